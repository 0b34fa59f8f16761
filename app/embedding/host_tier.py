"""A second cache, in host memory, for the rows that leave the device's."""

import numpy as np

from ..storage.layout import RowLayout
from ..storage.store import Store
from .cpu import CpuBackend
from .tier import Tier


class HostTier(Tier):
    """The cache level between the device and the store. It writes back the dirty rows that it evicts.

    A row that is also on the device may be out of date here. The copy here is replaced when the row leaves the device
    again.
    """

    def __init__(self, layout: RowLayout, store: Store, capacity: int) -> None:
        super().__init__(layout, CpuBackend(), capacity)
        self._store = store

    def take_in(self, records: np.ndarray, dirty: np.ndarray) -> None:
        """Cache the records that the device has evicted. `dirty` says which are newer than the store's."""
        for start in range(0, len(records), self.slots.capacity):
            part = records[start : start + self.slots.capacity]
            slots = self.slots.find(part["table"], part["id"])
            self.slots.pin(slots[slots >= 0])
            empty, victims = self.slots.claim(part["table"][slots < 0], part["id"][slots < 0])
            slots[slots < 0] = np.concatenate([empty, victims])
            self.before_change(slots)
            self._store.write(self.copy(victims[self.dirty[victims]]))
            self.assign(slots, part["table"], part["id"])
            self.fill(slots, part)
            self.dirty[slots] = dirty[start : start + len(part)]
            self.slots.unpin(slots)

    def hand_up(self, slots: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the records in these slots, and which are dirty. Storing those becomes the device tier's job."""
        dirty = self.dirty[slots]
        self.dirty[slots] = False
        return self.copy(slots), dirty
