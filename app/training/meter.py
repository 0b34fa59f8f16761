"""Measures a run, and reports about once a second."""

import time
from collections import deque
from collections.abc import Callable, Mapping

import torch

from app.checkpoint.manifest import History
from app.collectives import Channel, World
from app.config import Config
from app.embedding.shard import COUNTERS, Shard
from app.tracking.events import Event, Progress

_WARM_UP_STEPS = 5
_KEPT_LOSSES = 2000


class Meter:
    """Totals go on from `before`. Times and rates are this attempt's."""

    def __init__(
        self,
        config: Config,
        shard: Shard,
        world: World,
        channel: Channel,
        emit: Callable[[Event], None],
        before: History,
    ) -> None:
        self._config, self._shard, self._world, self._channel, self._emit = config, shard, world, channel, emit
        self._interval, self._before = min(1.0, config.mlflow.every_seconds), before
        self.step, self._samples, self._rate = before.step, before.samples, before.samples_per_second
        self._losses, self._unreported = deque(before.losses, _KEPT_LOSSES), list[float]()

    def start(self, steps: int, waits: Mapping[str, float]) -> None:
        self._steps, self._waits = steps, waits
        self._started = self._reported = time.perf_counter()
        self._warm = (self._started, self._samples)

    def is_due(self) -> bool:
        """Only the first rank looks at the clock. The others learn its answer from the step's all-reduce."""
        return self._channel.rank == 0 and time.perf_counter() - self._reported >= self._interval

    def record(self, samples: int, loss: float, report: bool) -> None:
        now, self.step, self._samples = time.perf_counter(), self.step + 1, self._samples + samples
        self._losses.append(loss)
        self._unreported.append(loss)
        self._rate = (self._samples - self._warm[1]) / (now - self._warm[0])
        if self.step - self._before.step == _WARM_UP_STEPS:
            self._warm = (now, self._samples)
        if report:
            own = torch.tensor(list(self._waits.values())) * self._world.has_samples
            waits = self._channel.sum(own) / self._world.trainers
            self._emit(
                Progress(
                    step=self.step,
                    steps=self._steps,
                    samples=self._samples,
                    seconds=now - self._started,
                    losses=self._unreported,
                    waits=dict(zip(self._waits, waits.tolist(), strict=True)),
                    tables=self._tables(),
                )
            )
            self._unreported, self._reported = [], now

    def history(self) -> History:
        """A collective."""
        return History(self.step, self._samples, self._rate, list(self._losses), self._tables())

    def _tables(self) -> dict[str, dict[str, int]]:
        totals, tables = self._channel.sum(torch.from_numpy(self._shard.counters())).T.tolist(), {}
        for name, counts in zip(self._config.tables, totals, strict=True):
            earlier = self._before.tables.get(name, {}) | {"rows": 0}  # Restored rows are counted again.
            tables[name] = {key: count + earlier.get(key, 0) for key, count in zip(COUNTERS, counts, strict=True)}
        return tables
