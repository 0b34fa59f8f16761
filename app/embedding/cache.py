"""One bank's rows on one shard: some in slots on the device, the rest on SSD or not made yet."""

import numpy as np

from app.copying import bytes_of, copy_rows
from app.embedding.banks import Bank
from app.embedding.initial import Initializer
from app.embedding.reference import TorchBackend
from app.embedding.snapshot import Snapshot
from app.embedding.tier import Tier
from app.storage.layout import UNTRAINED
from app.storage.precision import narrow
from app.storage.store import Store

_FLUSH_BYTES = 16 * 2**20


class Cache:
    """One thread moves rows in and out. Another may train the slots that are pinned."""

    def __init__(self, bank: Bank, store: Store, initializer: Initializer, backend: TorchBackend) -> None:
        self.bank, self.store = bank, store
        self._initializer, self._backend, self._layout = initializer, backend, bank.layout
        self.resize(0)

    def resize(self, capacity: int) -> None:
        """Forgets the rows in the slots."""
        self.tier = Tier(self._layout, self._backend, capacity)

    def empty(self) -> None:
        """Moves every row out and frees the slots' memory. No slot may be pinned."""
        chunk, filled = max(1, _FLUSH_BYTES // self._layout.row_bytes), self.tier.slots.filled
        for start in range(0, filled, chunk):
            self._evict(np.arange(start, min(start + chunk, filled)))
        self.resize(0)

    def close(self) -> None:
        self.store.close()
        self.resize(0)

    def snapshot(self, since: int) -> Snapshot:
        return Snapshot([self.tier], self.store, since)

    def admit(self, tables: np.ndarray, ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Brings rows into pinned slots. Returns the slots, and the table of each row evicted for them."""
        empty, victims = self.tier.slots.claim(len(ids))
        evicted = self.tier.slots.tables[victims]
        # Written before anything is read, so a row that is wanted again comes back with its newest value.
        self._evict(victims)
        records = self._layout.blank(tables, ids)
        new = np.flatnonzero(~self.store.read(records))
        if not self.bank.frozen:
            first = self._initializer.weights(tables[new], ids[new], self._layout.dim)
            copy_rows(records["weights"], new, narrow(first, self._layout.dtype), None)
        slots = np.concatenate([empty, victims])
        self.tier.fill(slots, records)
        return slots, evicted

    def _evict(self, slots: np.ndarray) -> None:
        self.tier.before_change(slots)
        self.store.write(self.tier.copy(slots[self.tier.dirty[slots]]))

    def mark_trained(self, slots: np.ndarray, step: int) -> np.ndarray:
        """Returns the table of each row that was trained for the first time."""
        first = slots[self.tier.steps[slots] == UNTRAINED]
        self.tier.steps[slots], self.tier.dirty[slots] = step, True
        return self.tier.slots.tables[first]

    def peek(self, tables: np.ndarray, ids: np.ndarray) -> np.ndarray:
        """The rows as they are now, changing nothing. A row that was never trained or loaded is zeros."""
        slots, records = self.tier.slots.find(tables, ids), np.empty(len(ids), self._layout.whole)
        cached, others = np.flatnonzero(slots >= 0), np.flatnonzero(slots < 0)
        self.store.read(outside := self._layout.blank(tables[others], ids[others]))
        for positions, found in ((cached, self.tier.copy(slots[cached])), (others, outside)):
            copy_rows(bytes_of(records), positions, bytes_of(found), None)
        records["weights"][records["step"] == UNTRAINED] = 0
        return records
