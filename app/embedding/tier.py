"""Rows in the slots of one level of a cache."""

from collections.abc import Callable

import numpy as np

from ..storage.layout import RowLayout
from ..system.memory import lazy_zeros
from .reference import TorchBackend
from .slots import Slots


class Tier:
    """One level of a cache: the weights, optimizer state and last step of the row in each slot.

    Weights lie apart from state, since TBE pools contiguous rows.
    """

    def __init__(self, layout: RowLayout, backend: TorchBackend, capacity: int) -> None:
        self.layout, self._backend = layout, backend
        self.slots = Slots(capacity)
        self.weights = backend.allocate(capacity, layout.dim, layout.dtype)
        self.state = backend.allocate(capacity, layout.state)
        self.steps = lazy_zeros((capacity,), np.int32)
        self.dirty = lazy_zeros((capacity,), np.bool_)
        """Whether a row is newer than what the levels below hold."""
        self.before_change: Callable[[np.ndarray], None] = lambda slots: None
        """Called with slots whose rows are about to be updated or evicted."""

    def copy(self, slots: np.ndarray) -> np.ndarray:
        """Return the rows in these slots as whole records, without checksums."""
        records = np.empty(len(slots), self.layout.whole)
        records["table"], records["id"] = self.slots.tables[slots], self.slots.ids[slots]
        records["step"] = self.steps[slots]
        self._backend.read_rows(self.weights, slots, records["weights"])
        self._backend.read_rows(self.state, slots, records["state"])
        return records

    def assign(self, slots: np.ndarray, tables: np.ndarray, ids: np.ndarray) -> None:
        """Record which rows the claimed slots hold now, and count them as clean."""
        self.slots.assign(slots, tables, ids)
        self.dirty[slots] = False

    def fill(self, slots: np.ndarray, records: np.ndarray) -> None:
        """Write whole records into these slots. Any thread may call it, while the slots are pinned."""
        self._backend.write_rows(self.weights, slots, records["weights"])
        self._backend.write_rows(self.state, slots, records["state"])
        self.steps[slots] = records["step"]
