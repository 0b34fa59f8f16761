"""A step on its way through the pipeline, and the stage that copies its samples to the device."""

from dataclasses import dataclass, field

import numpy as np
from torch import Tensor

from ..data.reader import LocalBatch
from ..embedding.lookup import Lookup
from ..embedding.shard import Prefetched
from ..sharding.plan import ShardingPlan
from ..system.streams import Event, Stream


@dataclass
class Step:
    local_batch: LocalBatch
    dense: Tensor  # [samples, dense columns]
    labels: Tensor  # [samples, labels]
    weights: Tensor | None  # [samples, 1]
    scales: list[Tensor | None]
    """For each bank, what turns its sums into means: [samples, features, 1]. None if it has no means."""
    ready: list[Event]
    """Computation waits for these: one from each stage that copies to the device."""
    lookups: list[Lookup] = field(default_factory=list)
    """Set by routing, and resolved by prefetch."""
    prefetched: Prefetched | None = None

    number = property(lambda self: self.local_batch.step)
    layout = property(lambda self: self.local_batch.layout)
    num_micro_batches = property(lambda self: self.layout.num_micro_batches)


class Copier:
    def __init__(self, plan: ShardingPlan, stream: Stream) -> None:
        self._stream = stream
        self._columns = [bank.columns for bank in plan.banks]
        self._is_mean = np.array([feature.table.pooling == "mean" for feature in plan.config.features])

    def __call__(self, share: LocalBatch) -> Step:
        batch = share.batch
        scales: list[Tensor | None] = [None] * len(self._columns)
        if self._is_mean.any():
            every = np.where(self._is_mean, batch.ids.mean_scales(), np.float32(1))  # Before routing splits the bags.
            for bank, columns in enumerate(self._columns):
                if self._is_mean[columns].any():
                    scales[bank] = self._stream.upload(every[:, columns, None])
        dense, labels = self._stream.upload(batch.dense), self._stream.upload(batch.labels)
        weights = self._stream.upload(batch.weights) if batch.weights.shape[1] else None
        return Step(share, dense, labels, weights, scales, [self._stream.record_event()])
