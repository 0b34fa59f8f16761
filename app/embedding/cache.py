"""One bank's rows on one shard: in slots on the device, in host memory, on SSD, or not made yet."""

from typing import NamedTuple

import numpy as np

from app.copying import bytes_of, copy_rows
from app.embedding.banks import Bank
from app.embedding.host_tier import HostTier
from app.embedding.initial import Initializer
from app.embedding.reference import TorchBackend
from app.embedding.snapshot import Snapshot
from app.embedding.tier import Tier
from app.storage.layout import UNTRAINED
from app.storage.precision import narrow
from app.storage.store import Store

_FLUSH_BYTES = 16 * 2**20


class Admitted(NamedTuple):
    slots: np.ndarray
    from_host: np.ndarray
    """Whether each row was in the host tier."""
    evicted_tables: np.ndarray


class Cache:
    """One thread moves rows in and out. Another may train the slots that are pinned."""

    def __init__(
        self, bank: Bank, store: Store, initializer: Initializer, backend: TorchBackend, host_slots: int
    ) -> None:
        self.bank, self.store = bank, store
        self._initializer, self._backend, self._layout = initializer, backend, bank.layout
        self.host = HostTier(bank.layout, store, host_slots) if host_slots else None
        self.resize(0)

    def resize(self, capacity: int) -> None:
        """Forgets the rows in the device's slots."""
        streams = self._backend.streams
        streams.rows.mark().synchronize()  # Copies may still be bound for the old slots.
        self.tier = Tier(self._layout, self._backend, capacity)
        streams.rows.wait(streams.compute.mark())  # Computation may still use the memory that the new ones got.

    def empty(self) -> None:
        """Moves every row off the device and frees the slots' memory. No slot may be pinned."""
        chunk, filled = max(1, _FLUSH_BYTES // self._layout.row_bytes), self.tier.slots.filled
        for start in range(0, filled, chunk):
            self._evict(np.arange(start, min(start + chunk, filled)))
        self.resize(0)

    def close(self) -> None:
        self.store.close()
        self.host = None
        self.resize(0)

    def snapshot(self, since: int) -> Snapshot:
        return Snapshot([self.tier, *([self.host] if self.host else [])], self.store, since)

    def admit(self, tables: np.ndarray, ids: np.ndarray) -> Admitted:
        """Brings rows into pinned slots."""
        empty, victims = self.tier.slots.claim(len(ids))
        evicted, records, dirty = (
            self.tier.slots.tables[victims],
            self._layout.blank(tables, ids),
            np.zeros(len(ids), bool),
        )
        host_slots, found = self._read_below(records)
        if self.host:
            dirty[host_slots >= 0] = self.host.hand_up(host_slots[host_slots >= 0])
        if not self.bank.frozen:
            new = np.flatnonzero(~found)
            first = self._initializer.weights(tables[new], ids[new], self._layout.dim)
            copy_rows(records["weights"], new, narrow(first, self._layout.dtype), None)
        # Finished before the next step's rows are read, so one that is wanted again comes back with its newest value.
        self._evict(victims)
        slots = np.concatenate([empty, victims])
        self.tier.fill(slots, records, dirty)
        return Admitted(slots, host_slots >= 0, evicted)

    def _read_below(self, records: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Fills records in from the host tier or the SSD. Returns their host slots, and which were in either."""
        if self.host is None:
            return np.full(len(records), -1), self.store.read(records)
        slots = self.host.read(records)
        return slots, self.store.read(records, skip=slots >= 0) | (slots >= 0)

    def _evict(self, slots: np.ndarray) -> None:
        self.tier.before_change(slots)
        if self.host:
            self.host.take_in(self.tier.copy(slots), self.tier.dirty[slots])
        else:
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
        self._read_below(outside := self._layout.blank(tables[others], ids[others]))
        for positions, found in ((cached, self.tier.copy(slots[cached])), (others, outside)):
            copy_rows(bytes_of(records), positions, bytes_of(found), None)
        records["weights"][records["step"] == UNTRAINED] = 0
        return records
