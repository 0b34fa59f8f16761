"""Which row is in which slot of a cache, and which slot to give up next."""

import numpy as np

from app.jit import kernel
from app.memory import lazy_zeros
from app.storage.index import Index

MAX_SLOTS = 2**31 - 1
_MAX_USES = 15


class Slots:
    """Eviction is CLOCK with a count of uses: each pass of the hand takes one off, and evicts at zero."""

    def __init__(self, capacity: int) -> None:
        self.capacity, self.filled = capacity, 0
        self.unpinned = capacity
        self.tables, self.ids = lazy_zeros((capacity,), np.int32), lazy_zeros((capacity,), np.int64)
        self._pins, self._uses = lazy_zeros((capacity,), np.int16), lazy_zeros((capacity,), np.uint8)
        self._index = Index(max_load=0.5, growth=1.5)
        self._hand = 0

    def find(self, tables: np.ndarray, ids: np.ndarray) -> np.ndarray:
        """Each row's slot, or -1."""
        return self._index.get(tables, ids)

    def pin(self, slots: np.ndarray) -> None:
        """Keeps these distinct slots from eviction until they are unpinned, and counts a use of each."""
        pins = self._pins[slots]
        self.unpinned -= len(pins) - int(np.count_nonzero(pins))
        self._pins[slots] = pins + 1
        self._uses[slots] = np.minimum(self._uses[slots] + 1, _MAX_USES)

    def unpin(self, slots: np.ndarray) -> None:
        self._pins[slots] = pins = self._pins[slots] - 1
        self.unpinned += len(pins) - int(np.count_nonzero(pins))

    def claim(self, count: int) -> tuple[np.ndarray, np.ndarray]:
        """Pins `count` slots for new rows. Returns those that were empty, and those that hold a row to evict."""
        assert count <= self.unpinned
        empty = np.arange(self.filled, min(self.filled + count, self.capacity))
        self._pins[empty] = 1
        victims = np.empty(count - len(empty), np.int64)
        self._hand = _sweep(self._pins, self._uses, self._hand, victims)
        self._index.remove(self.tables[victims], self.ids[victims])
        self.filled, self.unpinned = self.filled + len(empty), self.unpinned - count
        return empty, victims

    def assign(self, slots: np.ndarray, tables: np.ndarray, ids: np.ndarray) -> None:
        self.tables[slots], self.ids[slots] = tables, ids
        self._index.put(tables, ids, slots)


@kernel
def _sweep(pins: np.ndarray, uses: np.ndarray, hand: int, victims: np.ndarray) -> int:
    found = 0
    while found < len(victims):
        if pins[hand] == 0:
            if uses[hand] == 0:
                victims[found], pins[hand] = hand, 1
                found += 1
            else:
                uses[hand] -= 1
        hand = hand + 1 if hand + 1 < len(pins) else 0
    return hand
