"""Turns a run's totals into rates and shares, each over the time since the last."""

from collections.abc import Iterator
from statistics import fmean
from typing import NamedTuple

from ..system.stopwatch import STAGES, WAITS, shares_of, slowest_rank
from .events import Progress, Started, hit_rate


class Reading(NamedTuple):
    """One figure, such as a table's hit rate. MLflow and Prometheus each make a name of its parts."""

    family: str
    member: str | None
    """The table or the stage, in a family that has them."""
    name: str
    value: float


class Rates:
    """Computes one attempt's rates, each over the time since they were last read."""

    def __init__(self, start: Started, every_seconds: float) -> None:
        self._every_seconds, self._workers = every_seconds, len(start.workers)
        self._last = Progress(start.step, 0, start.samples, seconds=0, losses=[], times=[], tables=start.tables)

    def readings(self, now: Progress) -> list[Reading]:
        """Return the rates if `every_seconds` have passed or this is the last step, and else none."""
        if now.seconds - self._last.seconds < self._every_seconds and now.step < now.steps:
            return []
        then, self._last = self._last, now
        rate = (now.samples - then.samples) / (now.seconds - then.seconds)
        return [Reading("train", None, "samples_per_second", rate), *self._stages(then, now), *_tables(then, now)]

    def _stages(self, then: Progress, now: Progress) -> Iterator[Reading]:
        before = then.times or [dict.fromkeys(STAGES, 0.0)] * len(now.times)
        recent = [{key: own[key] - old[key] for key in STAGES} for own, old in zip(now.times, before, strict=True)]
        for stage in WAITS:
            total, latest = (fmean(own[stage] for own in times[: self._workers]) for times in (now.times, recent))
            yield Reading("pipeline", stage, "wait_seconds", total)
            yield Reading("pipeline", stage, "wait_fraction", latest / (now.seconds - then.seconds))
        for stage, share in shares_of(recent[slowest_rank(recent)]).items():
            yield Reading("stage", stage, "time_fraction", share)


def _tables(then: Progress, now: Progress) -> Iterator[Reading]:
    for table, totals in now.tables.items():
        before = then.tables.get(table, {})
        recent = {counter: total - before.get(counter, 0) for counter, total in totals.items()}
        for tier in ("", "host_"):
            if (rate := hit_rate(recent, tier)) is not None:
                yield Reading("table", table, f"{tier}hit_rate", rate)
        yield Reading("table", table, "lookups_per_second", recent["lookups"] / (now.seconds - then.seconds))
        for counter in ("cache_misses", "evictions", "rows", "ssd_read_bytes", "ssd_write_bytes", "sent_bytes"):
            yield Reading("table", table, counter, totals[counter])
