"""Rows of one width on SSD: an index over a log, kept compact."""

import threading
from collections.abc import Callable

import numpy as np

from ..kernels.copying import bytes_of, copy_rows
from .disk import Disk
from .frozen import FrozenStore
from .index import Index
from .layout import NOTHING_EXPIRED, RowLayout
from .log import MAX_SEGMENTS, POSITION_BITS, Log
from .resident import ResidentState
from .segment import checksums

# Compaction starts at 1.75 times the live records. It briefly holds a copy of one segment, and a
# segment is a sixteenth of the live records, so the disk stays under twice their size.
MAX_RECORDS_PER_ROW = 1.75
MIN_SEGMENT_BYTES = 2**20
_SEGMENT_SHARE = 16


class Store:
    """A key-value store on SSD for rows of one layout, keyed by (table, id).

    Rows come and go as whole records. Tables are numbered from 0 to `tables - 1`. It is not thread-safe.
    """

    def __init__(
        self, disk: Disk, name: str, layout: RowLayout, tables: int, min_segment_bytes: int = MIN_SEGMENT_BYTES
    ) -> None:
        self.folder, self._layout, self._record = disk.folder, layout, layout.record
        self._resident = ResidentState(layout.state) if layout.whole != layout.record else None
        self._log = Log(disk, name, self._record)
        self._index = Index(max_load=0.875, growth=1.2)  # 16 to 19.2 bytes a row
        self._reads: list[threading.Event] = []
        self._live = np.zeros(MAX_SEGMENTS, np.int64)
        self._min_segment = max(1, min_segment_bytes // self._record.itemsize)
        self.expired_through = NOTHING_EXPIRED
        """Rows of this step or an earlier one may be dropped at any time. Any thread may raise it."""
        self.read_bytes, self.write_bytes = np.zeros(tables, np.int64), np.zeros(tables, np.int64)

    def __len__(self) -> int:
        return len(self._index)

    def holds(self, tables: np.ndarray, ids: np.ndarray) -> np.ndarray:
        """Return whether each row is stored."""
        return self._index.get(tables, ids) >= 0

    def write(self, whole: np.ndarray) -> None:
        """Store whole records, replacing the earlier values of their rows. Then compact the log, if that is due."""
        for start in range(0, len(whole), self._log.chunk):
            records = whole[start : start + self._log.chunk]
            if self._resident is not None:
                self._resident.write(records)
                records = bytes_of(records)[:, : self._record.itemsize].flatten().view(self._record)
            records["checksum"] = checksums(records)
            self._append(records)
            while self._log.records > MAX_RECORDS_PER_ROW * len(self) + self._min_segment:
                self._compact(min(self._log.segments, key=self._live_share))
        if self.expired_through > NOTHING_EXPIRED:
            for number in [n for n, segment in self._log.segments.items() if segment.last_step <= self.expired_through]:
                self._compact(number)

    def read(self, whole: np.ndarray, skip: np.ndarray | bool = False) -> np.ndarray:
        """Fill in the records of `whole` whose table and id are stored, and return a mask of them.

        Records for which `skip` is true are left alone.
        """
        stored, finish = self.plan_read(whole, skip)
        finish()
        return stored

    def plan_read(self, whole: np.ndarray, skip: np.ndarray | bool = False) -> tuple[np.ndarray, Callable[[], None]]:
        """Do `read` in two parts: return its mask now, and a function that reads the records from disk.

        That function must be called, since compaction waits for it. Any thread may call it, while the store is in use
        again.
        """
        tables, ids = whole["table"].copy(), whole["id"].copy()
        places = self._index.get(tables, ids)
        stored = (places >= 0) & np.logical_not(skip)
        wanted, done = np.flatnonzero(stored), threading.Event()
        if self._resident is not None:
            self._resident.read(whole, wanted)
        self.read_bytes += self._bytes_by_table(tables[wanted])
        self._reads = [read for read in self._reads if not read.is_set()] + [done]

        def finish() -> None:
            try:
                ascending = wanted[np.argsort(places[wanted])]
                for start in range(0, len(wanted), self._log.chunk):
                    part = ascending[start : start + self._log.chunk]
                    records = self._log.read(places[part])
                    if (wrong := (records["id"] != ids[part]) | (records["table"] != tables[part])).any():
                        raise self._log.damaged(places[part[wrong.argmax()]], "another row lies in its place")
                    copy_rows(bytes_of(whole), part, bytes_of(records), None)
            finally:
                done.set()

        return stored, finish

    def freeze(self, since: int, tables: np.ndarray, ids: np.ndarray) -> FrozenStore:
        """Return a snapshot of the rows that were trained after the step `since`.

        It leaves out the rows given by `tables` and `ids`, which have newer values elsewhere.
        """
        numbers = [number for number, segment in self._log.segments.items() if segment.last_step > since]
        recent, places = np.zeros(MAX_SEGMENTS, bool), np.empty(0, np.uint32)
        recent[numbers] = True
        if numbers:
            places = np.concatenate([part[recent[part >> POSITION_BITS]] for part in self._index.numbers()])
            places.sort()
            outdated = self._index.get(tables, ids)
            outdated = outdated[(outdated >= 0) & recent[outdated >> POSITION_BITS]].astype(np.uint32)
            places = np.delete(places, np.searchsorted(places, np.sort(outdated)))
        resident = None if self._resident is None else self._resident.copy_after(since)
        return FrozenStore(self._layout, since, self._log.freeze(numbers), places, resident)

    def close(self) -> None:
        """Delete all of the store's files."""
        for number in list(self._log.segments):
            self._log.delete(number)

    def _forget(self, number: int, tables: np.ndarray, ids: np.ndarray) -> None:
        self._index.remove(tables, ids)
        self._live[number] -= len(ids)
        if self._resident is not None:
            self._resident.remove(tables, ids)

    def _append(self, records: np.ndarray) -> None:
        places = self._log.append(records, max(self._min_segment, len(self) // _SEGMENT_SHARE))
        before = self._index.put(records["table"], records["id"], places)
        self._live += np.bincount(places >> POSITION_BITS, minlength=MAX_SEGMENTS)
        self._live -= np.bincount(before[before >= 0] >> POSITION_BITS, minlength=MAX_SEGMENTS)
        self.write_bytes += self._bytes_by_table(records["table"])

    def _bytes_by_table(self, tables: np.ndarray) -> np.ndarray:
        return np.bincount(tables, minlength=len(self.read_bytes)) * self._record.itemsize

    def _live_share(self, number: int) -> float:
        return self._live[number] / self._log.segments[number].records

    def _compact(self, number: int) -> None:
        """Move a segment's live records, unless they have expired, to the end of the log, and delete the segment."""
        self._log.seal(number)
        first = number << POSITION_BITS
        stop = first + self._log.segments[number].records
        for start in range(first, stop, self._log.chunk):
            if not self._live[number]:
                break
            places = np.arange(start, min(start + self._log.chunk, stop))
            records = self._log.read(places)
            self.read_bytes += self._bytes_by_table(records["table"])
            live = self._index.get(records["table"], records["id"]) == places
            if (expired := live & (records["step"] <= self.expired_through)).any():
                self._forget(number, records["table"][expired], records["id"][expired])
            self._append(records.compress(live & ~expired))
        for read in self._reads:
            read.wait()
        self._log.delete(number)
