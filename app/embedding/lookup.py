"""One step's bags for one bank, resolved to rows on the device: pooling forward, gradients back."""

from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from app.data.batch import Jagged, offsets_of
from app.embedding.distinct import Distinct
from app.embedding.reference import DeviceBags, TorchBackend


class Lookup:
    """`source[slots[i]]` is the step's `i`-th distinct row."""

    def __init__(
        self, backend: TorchBackend, bags: Jagged, distinct: Distinct, source: Tensor, slots: np.ndarray
    ) -> None:
        self.slots, self.device_slots = slots, backend.tensor(slots)
        self._backend, self._source = backend, source
        self._features = bags.lengths.shape[1]
        self._host_offsets = offsets_of(bags.lengths)
        self._offsets = backend.tensor(self._host_offsets)
        self._weights = None if bags.weights is None else backend.tensor(bags.weights)
        self._row_of_id = backend.tensor(distinct.row_of_id)
        self._slot_of_id = backend.tensor(slots.take(distinct.row_of_id))

    @cached_property
    def gradients(self) -> Tensor:
        """Each distinct row's gradient, summed over the step so far."""
        return torch.zeros(len(self.slots), self._source.shape[1], device=self._source.device)

    def pool(self, start: int, stop: int) -> Tensor:
        """The sums of these samples' bags: [samples, features, dim]."""
        shape = (stop - start, self._features, self._source.shape[1])
        if not len(self.slots):
            return self._source.new_zeros(shape)
        return self._backend.pool(self._source, self._bags(start, stop, self._slot_of_id)).view(shape)

    def accumulate(self, start: int, stop: int, pooled_gradients: Tensor) -> None:
        bags = self._bags(start, stop, self._row_of_id)
        self._backend.accumulate(self.gradients, bags, pooled_gradients.reshape(-1, self._source.shape[1]))

    def _bags(self, start: int, stop: int, indices: Tensor) -> DeviceBags:
        first_bag, last_bag = start * self._features, stop * self._features
        ids = slice(int(self._host_offsets[first_bag]), int(self._host_offsets[last_bag]))
        offsets = self._offsets[first_bag : last_bag + 1] - ids.start
        return DeviceBags(offsets, indices[ids], None if self._weights is None else self._weights[ids])
