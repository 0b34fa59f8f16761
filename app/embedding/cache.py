"""One bank's rows on one shard: some in slots on the device, the rest on SSD or not made yet."""

from dataclasses import dataclass

import numpy as np

from app.embedding.banks import Bank
from app.embedding.initial import Initializer
from app.embedding.reference import TorchBackend
from app.embedding.slots import Slots
from app.embedding.snapshot import Snapshot
from app.memory import lazy_zeros
from app.storage.layout import UNTRAINED
from app.storage.resident import ResidentState
from app.storage.store import Store

_FLUSH_BYTES = 16 * 2**20


@dataclass(frozen=True)
class Rows:
    """Copies of rows, on the host."""

    steps: np.ndarray  # int32 [rows]: the step that last trained each
    values: np.ndarray  # float32 [rows, dim + state]


class Cache:
    """One thread moves rows in and out. Another may train the slots that are pinned."""

    def __init__(self, bank: Bank, store: Store, initializer: Initializer, backend: TorchBackend) -> None:
        self.bank, self.store = bank, store
        self._initializer, self._backend, self._layout = initializer, backend, bank.layout
        resident = self._layout.state and not self._layout.offloaded
        self._resident = ResidentState(self._layout.state) if resident else None
        self._allocate(0)

    def _allocate(self, capacity: int) -> None:
        self.slots = Slots(capacity)
        self.weights = self._backend.allocate(capacity, self._layout.dim)
        self.state = self._backend.allocate(capacity, self._layout.state)
        self._steps, self._dirty = lazy_zeros((capacity,), np.int32), lazy_zeros((capacity,), np.bool_)

    def empty(self) -> None:
        """Moves every row out and frees the slots' memory. No slot may be pinned."""
        self.flush()
        self._allocate(0)

    def close(self) -> None:
        self.store.close()
        self._allocate(0)

    def resize(self, capacity: int) -> None:
        assert not self.slots.filled
        self._allocate(capacity)

    def flush(self) -> None:
        """Stores every row that has changed."""
        self.store.reserve(int(np.count_nonzero(self._dirty[: self.slots.filled])))
        chunk = max(1, _FLUSH_BYTES // self._layout.row_bytes)
        for start in range(0, self.slots.filled, chunk):
            self._write_back(np.arange(start, min(start + chunk, self.slots.filled)))

    def put(self, tables: np.ndarray, ids: np.ndarray, steps: np.ndarray, values: np.ndarray) -> None:
        """Stores rows, each with its optimizer state after its weights, without caching them."""
        self.store.write(tables, ids, steps, values[:, : self._layout.width])
        if self._resident is not None:
            self._resident.write(tables, ids, steps, values[:, self._layout.dim :])

    def snapshot(self, since: int) -> Snapshot:
        self.flush()
        return Snapshot(self.store, self._resident, self._layout, since)

    def admit(self, tables: np.ndarray, ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Brings rows into pinned slots. Returns the slots, and the table of each row evicted for them."""
        empty, victims = self.slots.claim(len(ids))
        evicted = self.slots.tables[victims]
        # Written before anything is read, so a row that is wanted again comes back with its newest value.
        self._write_back(victims)
        rows, stored = self._fetch(tables, ids)
        if not self.bank.frozen:
            new = np.flatnonzero(~stored)
            rows.values[new, : self._layout.dim] = self._initializer.weights(tables[new], ids[new], self._layout.dim)
        slots = np.concatenate([empty, victims])
        self._backend.write_rows(self.weights, slots, rows.values[:, : self._layout.dim])
        self._backend.write_rows(self.state, slots, rows.values[:, self._layout.dim :])
        self._steps[slots] = rows.steps
        self.slots.assign(slots, tables, ids)
        return slots, evicted

    def mark_trained(self, slots: np.ndarray, step: int) -> np.ndarray:
        """Returns the table of each row that was trained for the first time."""
        first = slots[self._steps[slots] == UNTRAINED]
        self._steps[slots], self._dirty[slots] = step, True
        return self.slots.tables[first]

    def peek(self, tables: np.ndarray, ids: np.ndarray) -> Rows:
        """The rows as they are now, changing nothing. A row that was never trained or loaded is zeros."""
        slots = self.slots.find(tables, ids)
        cached, rows = slots >= 0, self._blank(len(ids))
        outside, _ = self._fetch(tables[~cached], ids[~cached])
        for chosen, found in ((cached, self._copy(slots[cached])), (~cached, outside)):
            rows.steps[chosen], rows.values[chosen] = found.steps, found.values
        rows.values[rows.steps == UNTRAINED] = 0
        return rows

    def _blank(self, count: int) -> Rows:
        width = self._layout.dim + self._layout.state
        return Rows(np.full(count, UNTRAINED, np.int32), np.zeros((count, width), np.float32))

    def _copy(self, slots: np.ndarray) -> Rows:
        parts = [self._backend.read_rows(tensor, slots) for tensor in (self.weights, self.state)]
        return Rows(self._steps[slots], np.concatenate(parts, axis=1))

    def _fetch(self, tables: np.ndarray, ids: np.ndarray) -> tuple[Rows, np.ndarray]:
        """Rows from outside the cache, and which of them exist there."""
        rows = self._blank(len(ids))
        stored = self.store.read(tables, ids, rows.steps, rows.values[:, : self._layout.width])
        if self._resident is not None:
            self._resident.read(tables, ids, rows.values[:, self._layout.dim :])
        return rows, stored

    def _write_back(self, slots: np.ndarray) -> None:
        slots = slots[self._dirty[slots]]
        if not len(slots):
            return
        rows = self._copy(slots)
        self.put(self.slots.tables[slots], self.slots.ids[slots], rows.steps, rows.values)
        self._dirty[slots] = False
