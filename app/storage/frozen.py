"""A store's changed rows as they were at one step, which another thread can read while training goes on."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from ..kernels.copying import bytes_of, copy_rows
from .layout import RowLayout
from .log import FrozenLog
from .resident import ResidentState
from .segment import checksums


@dataclass(frozen=True)
class FrozenStore:
    """A snapshot of the stored rows that were trained after the step `since`.

    Records never change, so it only needs their `places`, in ascending order. Some places may hold older rows, which
    are skipped on reading.
    """

    layout: RowLayout
    since: int
    log: FrozenLog
    places: np.ndarray
    resident: ResidentState | None

    def records(self) -> Iterator[np.ndarray]:
        """Yield the rows in chunks, as whole records with checksums."""
        for start in range(0, len(self.places), self.log.chunk):
            records = self.log.read(self.places[start : start + self.log.chunk].astype(np.int64))
            if not (changed := records["step"] > self.since).all():
                records = records.compress(changed)
            if self.resident is not None:
                stored, records = records, np.zeros(len(records), self.layout.whole)
                copy_rows(bytes_of(records), None, bytes_of(stored), None)
                self.resident.read(records, np.arange(len(records)))
                records["checksum"] = checksums(records)
            yield records

    def close(self) -> None:
        self.log.close()
