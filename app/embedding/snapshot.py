"""A bank's changed rows as they were at one step, which another thread can read while training goes on."""

from collections.abc import Iterator

import numpy as np

from app.storage.layout import RowLayout
from app.storage.resident import ResidentState
from app.storage.segment import checksums
from app.storage.store import Store


class Snapshot:
    """Made while nothing moves, after the cache is flushed. Records never change, so their places are enough."""

    def __init__(self, store: Store, resident: ResidentState | None, layout: RowLayout, since: int) -> None:
        self.layout, self._since = layout, since
        self._log, self._places = store.freeze(since)
        self._resident = None if resident is None else resident.copy_after(since)

    def records(self) -> Iterator[np.ndarray]:
        """The rows trained after `since`, each with its optimizer state."""
        self._places.sort()
        for start in range(0, len(self._places), self._log.chunk):
            records = self._log.read(self._places[start : start + self._log.chunk].astype(np.int64))
            if not (changed := records["step"] > self._since).all():
                records = records.compress(changed)
            yield records if self._resident is None else self._with_state(records, self._resident)

    def _with_state(self, records: np.ndarray, resident: ResidentState) -> np.ndarray:
        whole = np.zeros(len(records), RowLayout(self.layout.dim, self.layout.state, offloaded=True).record)
        for field in ("table", "id", "step"):
            whole[field] = records[field]
        whole["values"][:, : self.layout.dim] = records["values"]
        resident.read(records["table"], records["id"], whole["values"][:, self.layout.dim :])
        whole["checksum"] = checksums(whole)
        return whole

    def close(self) -> None:
        self._log.close()
