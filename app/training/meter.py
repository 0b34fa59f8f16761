"""Measures a run, and reports about once a second."""

import time
from collections.abc import Callable, Mapping

import torch

from app.collectives import Channel
from app.config import Config
from app.embedding.shard import COUNTERS, Shard
from app.tracking.events import Event, Progress, Summary

_WARM_UP_STEPS = 5


class Meter:
    def __init__(self, config: Config, shard: Shard, channel: Channel, emit: Callable[[Event], None]) -> None:
        self._config, self._shard, self._channel, self._emit = config, shard, channel, emit
        self._interval = min(1.0, config.mlflow.every_seconds)
        self._step = self._samples = 0
        self._losses: list[float] = []
        self._last_loss = 0.0

    def start(self, steps: int, waits: Mapping[str, float]) -> None:
        self._steps, self._waits = steps, waits
        self._started = self._reported = self._finished = time.perf_counter()
        self._warm = (self._started, 0)

    def is_due(self) -> bool:
        """Only the first rank looks at the clock. The others learn its answer from the step's all-reduce."""
        return self._channel.rank == 0 and time.perf_counter() - self._reported >= self._interval

    def record(self, samples: int, loss: float, report: bool) -> None:
        self._step, self._samples, self._last_loss = self._step + 1, self._samples + samples, loss
        self._losses.append(loss)
        self._finished = time.perf_counter()
        if self._step == _WARM_UP_STEPS < self._steps:
            self._warm = (self._finished, self._samples)
        if report or self._step == self._steps:
            waits = self._channel.sum(torch.tensor(list(self._waits.values()))) / self._channel.size
            self._emit(
                Progress(
                    step=self._step,
                    steps=self._steps,
                    samples=self._samples,
                    seconds=self._finished - self._started,
                    losses=self._losses,
                    waits=dict(zip(self._waits, waits.tolist(), strict=True)),
                    tables=self._tables(),
                )
            )
            self._losses, self._reported = [], self._finished

    def summarise(self, metrics: dict[str, float | None] | None) -> Summary:
        """A collective."""
        since, samples_then = self._warm
        return Summary(
            steps=self._step,
            samples=self._samples,
            loss=self._last_loss,
            samples_per_second=(self._samples - samples_then) / (self._finished - since),
            eval=metrics,
            restarts=0,
            world_sizes=[self._channel.size],
            tables=self._tables(),
        )

    def _tables(self) -> dict[str, dict[str, int]]:
        totals = self._channel.sum(torch.from_numpy(self._shard.counters())).T.tolist()
        return {
            name: dict(zip(COUNTERS, counts, strict=True))
            for name, counts in zip(self._config.tables, totals, strict=True)
        }
