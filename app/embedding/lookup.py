"""One step's bags for one bank, resolved to rows on the device: pooling forward, gradients back."""

from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..data.batch import Jagged
from .distinct import Distinct, RoutedBags
from .reference import DeviceBags, TorchBackend


class TrainedRows(NamedTuple):
    """The rows that a step updates."""

    slots: np.ndarray
    device_slots: Tensor
    gradients: Tensor
    chosen: np.ndarray | slice
    """Their places among the step's distinct rows."""


class Lookup:
    """Pools one bank's bags of a step, and sums their rows' gradients.

    The constructor copies the bags to the device. `resolve` then says where their rows are.
    """

    def __init__(self, backend: TorchBackend, bags: RoutedBags) -> None:
        self.rows, self.ids_by_feature = bags.rows, bags.ids.lengths.sum(axis=0)
        self._backend, self._host_offsets = backend, bags.ids.offsets
        self.admitted: np.ndarray | None = None
        """Which of the distinct rows are trained, if not all."""
        upload = backend.streams.ids.upload
        self._offsets, self._row_of_id = upload(self._host_offsets), upload(bags.rows.row_of_id)
        self._weights = None if bags.ids.weights is None else upload(bags.ids.weights)

    @staticmethod
    def of_union(backend: TorchBackend, parts: Sequence["Lookup"]) -> "Lookup":
        """Return a lookup that has all of the parts' rows, and no bags. See `add_gradients`."""
        rows = Distinct.union([part.rows.tables for part in parts], [part.rows.ids for part in parts])
        no_bags = Jagged(np.empty((0, len(parts[0].ids_by_feature)), np.int32), rows.ids[:0], None)
        union = Lookup(backend, RoutedBags(no_bags, rows))
        if any(part.admitted is not None for part in parts):
            admitted = [np.ones(len(x.rows), bool) if x.admitted is None else x.admitted for x in parts]
            union.admitted = np.bincount(rows.row_of_id, np.concatenate(admitted), len(rows)) > 0
        return union

    def add_gradients(self, parts: Sequence["Lookup"]) -> None:
        """Add up the gradients of the parts that this is the union of."""
        for part, places in zip(parts, self._row_of_id.split([len(part.rows) for part in parts]), strict=True):
            self.gradients.index_add_(0, places, part.gradients)

    def zero_grad(self) -> None:
        vars(self).pop("gradients", None)

    def rows_used_by(self, ranges: Iterable[tuple[int, int]]) -> np.ndarray:
        """Return a mask of the distinct rows that these ranges of samples use."""
        used, features = np.zeros(len(self.rows), bool), len(self.ids_by_feature)
        for start, stop in ranges:
            used[self.rows.row_of_id[self._host_offsets[start * features] : self._host_offsets[stop * features]]] = True
        return used

    def resolve(self, source: Tensor, slots: np.ndarray) -> None:
        """Note where the rows are: `source[slots[i]]` is the step's `i`-th distinct row."""
        upload = self._backend.streams.rows.upload
        self._source, self.slots, self.device_slots = source, slots, upload(slots)

    @cached_property
    def _pooled_from(self) -> tuple[Tensor, Tensor]:
        """Rows, and each id's among them. 16-bit rows are widened when the step's turn comes and they are final."""
        if self._source.dtype == torch.float32:
            return self._source, self.device_slots.index_select(0, self._row_of_id)
        return self._source.index_select(0, self.device_slots).float(), self._row_of_id

    @cached_property
    def gradients(self) -> Tensor:
        """Each distinct row's gradient, summed over the step so far."""
        return self._source.new_zeros(len(self.slots), self._source.shape[1], dtype=torch.float32)

    @cached_property
    def trained_rows(self) -> TrainedRows:
        """The rows to update. Read it only once all gradients have been accumulated."""
        if self.admitted is None:
            return TrainedRows(self.slots, self.device_slots, self.gradients, slice(None))
        chosen = self._backend.streams.compute.upload(np.flatnonzero(self.admitted))
        return TrainedRows(self.slots[self.admitted], self.device_slots[chosen], self.gradients[chosen], self.admitted)

    def pool(self, start: int, stop: int) -> Tensor:
        """Return the sums of these samples' bags: [samples, features, dim]."""
        shape = (stop - start, len(self.ids_by_feature), self._source.shape[1])
        if not len(self.slots):
            return self._source.new_zeros(shape, dtype=torch.float32)
        rows, indices = self._pooled_from
        return self._backend.pool(rows, self._bags(start, stop, indices)).view(shape)

    def accumulate(self, start: int, stop: int, pooled_gradients: Tensor) -> None:
        """Add the gradients of these samples' sums to those of their rows."""
        bags = self._bags(start, stop, self._row_of_id)
        self._backend.accumulate(self.gradients, bags, pooled_gradients.reshape(-1, self._source.shape[1]))

    def _bags(self, start: int, stop: int, indices: Tensor) -> DeviceBags:
        first_bag, last_bag = (sample * len(self.ids_by_feature) for sample in (start, stop))
        ids = slice(int(self._host_offsets[first_bag]), int(self._host_offsets[last_bag]))
        offsets = self._offsets[first_bag : last_bag + 1] - ids.start
        return DeviceBags(offsets, indices[ids], None if self._weights is None else self._weights[ids])
