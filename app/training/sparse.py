"""The sparse half of a step, over all ranks: pooling forward, and gradients back to the rows."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..distributed.process_group import ProcessGroup
from ..embedding.banks import Bank
from ..models.pooled import Pooled
from ..sharding.output_dist import OutputDist
from ..sharding.plan import ShardingPlan
from .dense import squared_norm
from .inputs import Step


class SparseModel:
    """`trainers` joins the ranks that have samples, and is None on the others."""

    def __init__(
        self, plan: ShardingPlan, process_group: ProcessGroup, trainers: ProcessGroup | None, device: torch.device
    ) -> None:
        self._banks, self._rank, self._trainers = plan.banks, process_group.rank, trainers
        self._output_dist, self._keys = (
            OutputDist(plan, process_group, device),
            [feature.key for feature in plan.config.features],
        )
        self._bank_keys = [feature.key for bank in plan.banks for feature in bank.features]
        self._positions = [torch.tensor(bank.columns, device=device) for bank in plan.banks]

    def pool(self, step: Step, micro_batch: int) -> list[Tensor]:
        """The sums of this rank's bags in a round, for each bank."""
        partial = [
            lookup.pool(*self._samples(bank, step, micro_batch))
            for bank, lookup in zip(self._banks, step.lookups, strict=True)
        ]
        return self._output_dist.forward(partial, step.layout.sizes[micro_batch].tolist())

    def by_feature(self, step: Step, micro_batch: int, sums: Sequence[Tensor]) -> dict[str, Tensor]:
        """The model's input. Shards only sum: a mean is taken here, once the parts of a bag have been added up."""
        samples = slice(*step.layout.range_in_local_batch(micro_batch, self._rank))
        banks = [x if scale is None else x * scale[samples] for x, scale in zip(sums, step.scales, strict=True)]
        if len(banks) == 1:
            return Pooled(self._keys, banks[0])
        if len({bank.shape[2] for bank in banks}) == 1:
            return Pooled(self._keys, _Interleave.apply(self._positions, *banks))
        pooled = dict(zip(self._bank_keys, (vectors for bank in banks for vectors in bank.unbind(1)), strict=True))
        return {key: pooled[key] for key in self._keys}

    def accumulate(self, step: Step, micro_batch: int, sums: Sequence[Tensor]) -> None:
        """Adds the gradients that the sums have received to those of their rows."""
        gradients = [torch.zeros_like(bank) if bank.grad is None else bank.grad for bank in sums]
        gradients = self._output_dist.backward(gradients, step.layout.sizes[micro_batch].tolist())
        for bank, lookup, gradient in zip(self._banks, step.lookups, gradients, strict=True):
            if not bank.frozen:
                lookup.accumulate(*self._samples(bank, step, micro_batch), gradient)

    def reduce(self, step: Step) -> Tensor | float:
        """Sums the gradients of replicated rows. Returns this rank's part of all rows' squared gradient norm."""
        trained = [pair for pair in zip(self._banks, step.lookups, strict=True) if not pair[0].frozen]
        copies = [lookup.gradients.view(-1) for bank, lookup in trained if bank.replicated]
        if copies and self._trainers:
            totals = self._trainers.all_reduce(torch.cat(copies))
            for gradients, total in zip(copies, totals.split(list(map(len, copies))), strict=True):
                gradients.copy_(total)
        counted = (lookup for bank, lookup in trained if self._rank == 0 or not bank.replicated)
        return sum(squared_norm(lookup.learning.gradients) for lookup in counted)

    def _samples(self, bank: Bank, step: Step, micro_batch: int) -> tuple[int, int]:
        """A replicated bank pools this rank's samples alone."""
        layout = step.layout
        return (
            layout.range_in_local_batch(micro_batch, self._rank)
            if bank.replicated
            else layout.range_in_step(micro_batch)
        )


class _Interleave(torch.autograd.Function):
    """Puts banks' features at their positions in one tensor, with a single copy each way."""

    @staticmethod
    def forward(context: Any, positions: list[Tensor], *banks: Tensor) -> Tensor:
        context.positions = positions
        stacked = banks[0].new_empty(len(banks[0]), sum(map(len, positions)), banks[0].shape[2])
        for own, bank in zip(positions, banks, strict=True):
            stacked.index_copy_(1, own, bank)
        return stacked

    @staticmethod
    def backward(context: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        return None, *(upstream.index_select(1, own) for own in context.positions)
