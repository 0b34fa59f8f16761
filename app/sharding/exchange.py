"""The output dist: pooled vectors go from shards to the ranks that own the samples, and gradients go back.

One all-to-all carries every table. A table-wise feature arrives from one shard. A row-wise feature
arrives as a partial sum from each, and adding those up completes its reduce-scatter.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from app.collectives import Channel
from app.sharding.plan import Plan


class Exchange:
    """Tensors are [samples, features, dim], one for each bank."""

    def __init__(self, plan: Plan, channel: Channel, device: torch.device) -> None:
        self._channel = channel
        self._shapes = [(len(bank.features), bank.layout.dim) for bank in plan.banks]
        # For each shard and bank, which of the bank's features the shard serves.
        self._served = [
            [
                torch.tensor([plan.holds(shard, table) for table in bank.tables]).nonzero()[:, 0].to(device)
                for bank in plan.banks
            ]
            for shard in range(plan.ranks)
        ]
        self._columns = [
            [len(features) * dim for features, (_, dim) in zip(served, self._shapes, strict=True)]
            for served in self._served
        ]

    def forward(self, partial: Sequence[Tensor], sizes: Sequence[int]) -> list[Tensor]:
        """From this shard's sums for a round, whose ranks have `sizes` samples, to this rank's whole sums."""
        if self._channel.size == 1:
            return list(partial)
        samples = sizes[self._channel.rank]
        outgoing = _side_by_side(partial).split(list(sizes))
        received = self._channel.swap(outgoing, [samples * sum(columns) for columns in self._columns])
        pooled = [partial[0].new_zeros(samples, *shape) for shape in self._shapes]
        for shard, message in enumerate(received):
            parts = self._by_bank(message, samples, shard)
            for total, features, part in zip(pooled, self._served[shard], parts, strict=True):
                total.index_add_(1, features, part)
        return pooled

    def backward(self, gradients: Sequence[Tensor], sizes: Sequence[int]) -> list[Tensor]:
        """From the gradients of this rank's whole sums to those of this shard's sums for the round."""
        if self._channel.size == 1:
            return list(gradients)
        outgoing = [
            _side_by_side([bank.index_select(1, features) for bank, features in zip(gradients, served, strict=True)])
            for served in self._served
        ]
        rank = self._channel.rank
        received = self._channel.swap(outgoing, [size * sum(self._columns[rank]) for size in sizes])
        return self._by_bank(torch.cat(received), sum(sizes), rank)

    def _by_bank(self, message: Tensor, samples: int, shard: int) -> list[Tensor]:
        parts = message.view(samples, sum(self._columns[shard])).split(self._columns[shard], dim=1)
        return [
            part.view(samples, len(features), dim)
            for part, features, (_, dim) in zip(parts, self._served[shard], self._shapes, strict=True)
        ]


def _side_by_side(banks: Sequence[Tensor]) -> Tensor:
    return banks[0].flatten(1) if len(banks) == 1 else torch.cat([bank.flatten(1) for bank in banks], dim=1)
