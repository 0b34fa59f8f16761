"""A second cache, in host memory, for the rows that leave the device's."""

import numpy as np

from app.copying import bytes_of, copy_rows
from app.embedding.cpu import CpuBackend
from app.embedding.tier import Tier
from app.storage.layout import RowLayout
from app.storage.store import Store


class HostTier(Tier):
    """A row that is also on the device may be out of date here. It is replaced when it leaves the device again."""

    def __init__(self, layout: RowLayout, store: Store, capacity: int) -> None:
        super().__init__(layout, CpuBackend(), capacity)
        self._store = store

    def take_in(self, records: np.ndarray, dirty: np.ndarray) -> None:
        for start in range(0, len(records), self.slots.capacity):
            part = records[start : start + self.slots.capacity]
            slots = self.slots.find(part["table"], part["id"])
            self.slots.pin(slots[slots >= 0])
            empty, victims = self.slots.claim(int(np.count_nonzero(slots < 0)))
            slots[slots < 0] = np.concatenate([empty, victims])
            self.before_change(slots)
            self._store.write(self.copy(victims[self.dirty[victims]]))
            self.fill(slots, part, dirty[start : start + len(part)])
            self.slots.unpin(slots)

    def read(self, records: np.ndarray) -> np.ndarray:
        """Fills in the records that it holds. Returns each one's slot, or -1."""
        slots = self.slots.find(records["table"], records["id"])
        copy_rows(bytes_of(records), np.flatnonzero(slots >= 0), bytes_of(self.copy(slots[slots >= 0])), None)
        return slots

    def hand_up(self, slots: np.ndarray) -> np.ndarray:
        """Which of these rows are dirty. Storing them becomes the job of the tier above."""
        dirty = self.dirty[slots]
        self.dirty[slots] = False
        return dirty
