"""One step's bags for one bank, resolved to rows on the device: pooling forward, gradients back."""

from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from app.data.batch import offsets_of
from app.embedding.distinct import Bags
from app.embedding.reference import DeviceBags, TorchBackend


class Lookup:
    """`source[slots[i]]` is the step's `i`-th distinct row."""

    def __init__(
        self, backend: TorchBackend, bags: Bags, source: Tensor, slots: np.ndarray, noise: np.ndarray | None = None
    ) -> None:
        self.slots, self.device_slots = slots, backend.tensor(slots)
        self.noise = None if noise is None else backend.tensor(noise)
        self._backend, self._source = backend, source
        self._features = bags.ids.lengths.shape[1]
        self._host_offsets = offsets_of(bags.ids.lengths)
        self._offsets = backend.tensor(self._host_offsets)
        self._weights = None if bags.ids.weights is None else backend.tensor(bags.ids.weights)
        self._row_of_id = self._index_of_id = backend.tensor(bags.rows.row_of_id)
        if source.dtype == torch.float32:
            self._index_of_id = backend.tensor(slots.take(bags.rows.row_of_id))

    @cached_property
    def _pooled_from(self) -> Tensor:
        """16-bit rows are widened once a step, when its turn has come and they no longer change."""
        rows = self._source
        return rows if rows.dtype == torch.float32 else rows.index_select(0, self.device_slots).float()

    @cached_property
    def gradients(self) -> Tensor:
        """Each distinct row's gradient, summed over the step so far."""
        return torch.zeros(len(self.slots), self._source.shape[1], device=self._source.device)

    def pool(self, start: int, stop: int) -> Tensor:
        """The sums of these samples' bags: [samples, features, dim]."""
        shape = (stop - start, self._features, self._source.shape[1])
        if not len(self.slots):
            return torch.zeros(shape, device=self._source.device)
        return self._backend.pool(self._pooled_from, self._bags(start, stop, self._index_of_id)).view(shape)

    def accumulate(self, start: int, stop: int, pooled_gradients: Tensor) -> None:
        bags = self._bags(start, stop, self._row_of_id)
        self._backend.accumulate(self.gradients, bags, pooled_gradients.reshape(-1, self._source.shape[1]))

    def _bags(self, start: int, stop: int, indices: Tensor) -> DeviceBags:
        first_bag, last_bag = start * self._features, stop * self._features
        ids = slice(int(self._host_offsets[first_bag]), int(self._host_offsets[last_bag]))
        offsets = self._offsets[first_bag : last_bag + 1] - ids.start
        return DeviceBags(offsets, indices[ids], None if self._weights is None else self._weights[ids])
