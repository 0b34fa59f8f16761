"""Rows of one width on SSD: an index over a log, kept compact."""

import numpy as np

from app.storage.disk import Disk
from app.storage.index import Index
from app.storage.layout import RowLayout
from app.storage.log import MAX_SEGMENTS, POSITION_BITS, FrozenLog, Log
from app.storage.segment import checksums

# Compaction starts at 1.75 times the live records. It briefly holds a copy of one segment, and a
# segment is a sixteenth of the live records, so the disk stays under twice their size.
_MAX_RECORDS_PER_ROW = 1.75
_SEGMENT_SHARE = 16


class Store:
    """Not thread-safe. Tables are numbered from 0 to `tables - 1`."""

    def __init__(self, disk: Disk, name: str, layout: RowLayout, tables: int, min_segment_bytes: int = 2**20) -> None:
        self._record = layout.record
        self._log = Log(disk, name, self._record)
        self._index = Index(max_load=0.875, growth=1.2)  # 16 to 19.2 bytes a row
        self._live = np.zeros(MAX_SEGMENTS, np.int64)
        self._min_segment = max(1, min_segment_bytes // self._record.itemsize)
        self.read_bytes, self.write_bytes = np.zeros(tables, np.int64), np.zeros(tables, np.int64)

    def __len__(self) -> int:
        return len(self._index)

    def holds(self, tables: np.ndarray, ids: np.ndarray) -> np.ndarray:
        return self._index.get(tables, ids) >= 0

    def reserve(self, rows: int) -> None:
        """Grows the index once, where many writes would grow it many times."""
        self._index.reserve(rows)

    def write(self, tables: np.ndarray, ids: np.ndarray, steps: np.ndarray, values: np.ndarray) -> None:
        for start in range(0, len(ids), self._log.chunk):
            part = slice(start, start + self._log.chunk)
            records = np.empty(len(ids[part]), self._record)
            records["table"], records["id"] = tables[part], ids[part]
            records["step"], records["values"] = steps[part], values[part]
            records["checksum"] = checksums(records)
            self._append(records)
            while self._log.records > _MAX_RECORDS_PER_ROW * len(self) + self._min_segment:
                self._compact(min(self._log.segments, key=self._live_share))

    def read(self, tables: np.ndarray, ids: np.ndarray, steps: np.ndarray, values: np.ndarray) -> np.ndarray:
        """Fills in `steps` and `values` for the rows that are stored, and returns which those are."""
        places = self._index.get(tables, ids)
        stored = places >= 0
        wanted = np.flatnonzero(stored)
        wanted = wanted[np.argsort(places[wanted])]
        for start in range(0, len(wanted), self._log.chunk):
            part = wanted[start : start + self._log.chunk]
            records = self._fetch(places[part])
            if (wrong := (records["id"] != ids[part]) | (records["table"] != tables[part])).any():
                raise self._log.damaged(places[part[wrong.argmax()]], "another row lies in its place")
            steps[part], values[part] = records["step"], records["values"]
        return stored

    def freeze(self, since: int) -> tuple[FrozenLog, np.ndarray]:
        """The places of live records, among them all that were trained after `since`, and a reader for them."""
        numbers = [number for number, segment in self._log.segments.items() if segment.last_step > since]
        recent = np.zeros(MAX_SEGMENTS, bool)
        recent[numbers] = True
        places = np.concatenate([part[recent[part >> POSITION_BITS]] for part in self._index.numbers()])
        return self._log.freeze(numbers), places

    def close(self) -> None:
        for number in list(self._log.segments):
            self._log.delete(number)

    def _fetch(self, places: np.ndarray) -> np.ndarray:
        records = self._log.read(places)
        self.read_bytes += self._bytes_by_table(records)
        return records

    def _append(self, records: np.ndarray) -> None:
        places = self._log.append(records, max(self._min_segment, len(self) // _SEGMENT_SHARE))
        before = self._index.put(records["table"], records["id"], places)
        self._live += np.bincount(places >> POSITION_BITS, minlength=MAX_SEGMENTS)
        self._live -= np.bincount(before[before >= 0] >> POSITION_BITS, minlength=MAX_SEGMENTS)
        self.write_bytes += self._bytes_by_table(records)

    def _bytes_by_table(self, records: np.ndarray) -> np.ndarray:
        return np.bincount(records["table"], minlength=len(self.read_bytes)) * records.itemsize

    def _live_share(self, number: int) -> float:
        return self._live[number] / self._log.segments[number].records

    def _compact(self, number: int) -> None:
        """Moves a segment's live records to the end of the log, and deletes it."""
        self._log.seal(number)
        first = number << POSITION_BITS
        stop = first + self._log.segments[number].records
        for start in range(first, stop, self._log.chunk):
            if not self._live[number]:
                break
            places = np.arange(start, min(start + self._log.chunk, stop))
            records = self._fetch(places)
            self._append(records[self._index.get(records["table"], records["id"]) == places])
        self._log.delete(number)
