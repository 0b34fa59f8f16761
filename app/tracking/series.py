"""Turns a config into named params, and events into named metrics."""

import hashlib
import json
import re
from collections.abc import Iterator
from typing import Any

from app.config import Config
from app.config.convert import to_tree
from app.tracking.events import Evaluated, Event, Progress, Started, Summary, hit_rate
from app.uris import without_credentials

Point = tuple[str, float, int]
"""A metric's name, its value and its step."""

_MAX_PART, _MAX_KEY, _MAX_VALUE = 100, 250, 6000


def safe_name(name: str, longest: int = _MAX_PART) -> str:
    """The name itself where MLflow takes it. Otherwise a cleaned one, with a hash to keep it distinct."""
    cleaned = re.sub(r"^\.|[^\w.\- ]", "_", name, flags=re.ASCII)
    if cleaned == name and 0 < len(name) <= longest:
        return name
    return f"{cleaned[: longest - 9]}-{hashlib.sha256(name.encode()).hexdigest()[:8]}"


def params_of(config: Config) -> dict[str, str]:
    def leaves(value: Any, key: tuple[str, ...]) -> Iterator[tuple[str, str]]:
        if isinstance(value, dict) and value:
            for name, item in value.items():
                yield from leaves(item, (*key, safe_name(name)))
        else:
            text = value if isinstance(value, str) else json.dumps(value, default=str)
            yield safe_name(".".join(key), _MAX_KEY), without_credentials(text)[:_MAX_VALUE]

    return dict(leaves(to_tree(config), ()))


def _evaluation(metrics: dict[str, Any], step: int) -> list[Point]:
    scores = {name: value for name, value in metrics.items() if name != "labels"}
    for label, own in metrics.get("labels", {}).items():
        scores |= {f"{safe_name(label)}/{name}": value for name, value in own.items() if name != "samples"}
    return [(f"eval/{name}", value, step) for name, value in scores.items() if value is not None]


class Series:
    """The loss is logged for every step. Rates cover the time since they were last logged."""

    def __init__(self, every_seconds: float) -> None:
        self._every_seconds = every_seconds
        self._begin(Started(step=0, samples=0, losses=[], tables={}, workers=[], shards=[]))

    def _begin(self, start: Started) -> None:
        self._last = Progress(start.step, 0, start.samples, seconds=0, losses=[], waits={}, tables=start.tables)
        self._workers = len(start.workers)

    def points(self, event: Event) -> list[Point]:
        points: list[Point] = []
        if isinstance(event, Summary):
            points += _evaluation(event.eval or {}, event.steps)
        elif isinstance(event, Evaluated):
            points += _evaluation(event.metrics, event.step)
        if isinstance(event, Started | Progress):
            first = event.step - len(event.losses) + 1
            points += [("train/loss", loss, step) for step, loss in enumerate(event.losses, first)]
        if isinstance(event, Started):
            self._begin(event)
        elif isinstance(event, Progress):
            points.append(("cluster/world_size", self._workers, event.step))
            if event.seconds - self._last.seconds >= self._every_seconds or event.step == event.steps:
                points += [(name, value, event.step) for name, value in self._rates(event)]
                self._last = event
        return points

    def _rates(self, now: Progress) -> Iterator[tuple[str, float]]:
        then = self._last
        seconds = now.seconds - then.seconds
        yield "train/samples_per_second", (now.samples - then.samples) / seconds
        for stage, waited in now.waits.items():
            yield f"pipeline/{stage}/wait_seconds", waited
            yield f"pipeline/{stage}/wait_fraction", (waited - then.waits.get(stage, 0)) / seconds
        for name, totals in now.tables.items():
            prefix, before = f"table/{safe_name(name)}", then.tables.get(name, {})
            recent = {counter: total - before.get(counter, 0) for counter, total in totals.items()}
            for tier in ("", "host_"):
                if (rate := hit_rate(recent, tier)) is not None:
                    yield f"{prefix}/{tier}hit_rate", rate
            yield f"{prefix}/lookups_per_second", recent["lookups"] / seconds
            for counter in ("cache_misses", "evictions", "rows", "ssd_read_bytes", "ssd_write_bytes"):
                yield f"{prefix}/{counter}", totals[counter]
