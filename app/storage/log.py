"""Records in numbered segments. A record's place is its segment's number and its position there."""

import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from ..errors import StorageError
from ..kernels.copying import bytes_of, copy_rows
from .disk import Disk, disk_errors
from .segment import HEADER_BYTES, Segment, checksums

POSITION_BITS = 20
MAX_SEGMENTS = 2 ** (32 - POSITION_BITS) - 1
_CHUNK_BYTES = 8 * 2**20


class LogReader:
    """Reads records by their places, and checks them."""

    def __init__(self, disk: Disk, record: np.dtype) -> None:
        self._disk, self._record = disk, record
        self.chunk = max(1, _CHUNK_BYTES // (record.itemsize + 2 * disk.read_block))
        """How many records to move at a time, which bounds the buffers."""
        self._fds, self._paths = np.zeros(MAX_SEGMENTS, np.int64), dict[int, Path]()

    def read(self, places: np.ndarray) -> np.ndarray:
        """Return the records at up to `chunk` ascending places. Records that share a disk block share a read.

        Raises StorageError if a read fails or a checksum does not match. Any thread may call it.
        """
        size, block = self._record.itemsize, self._disk.read_block
        numbers, offsets = places >> POSITION_BITS, self._offsets(places)
        starts, stops = offsets // block * block, -(-(offsets + size) // block) * block
        opens = np.concatenate([[True], (numbers[1:] != numbers[:-1]) | (starts[1:] > stops[:-1])])
        firsts, read_of = np.flatnonzero(opens), np.cumsum(opens) - 1
        sizes = stops[np.append(firsts[1:], len(places)) - 1] - starts[firsts]
        landings = np.cumsum(sizes) - sizes
        with self._disk.io_context() as io, disk_errors(self._disk.folder, "read from"):
            buffer = io.buffer(int(sizes.sum()))
            got = io.reads.read(self._fds[numbers[firsts]], starts[firsts], sizes, buffer, landings)
            records, at = np.empty(len(places), self._record), (landings - starts[firsts])[read_of] + offsets
            copy_rows(bytes_of(records), None, sliding_window_view(buffer, size), at)
        if (short := got != sizes).any():
            place, result = places[firsts[short.argmax()]], int(got[short.argmax()])
            raise self.damaged(place, os.strerror(-result) if result < 0 else "the file ends early")
        if (wrong := checksums(records) != records["checksum"]).any():
            raise self.damaged(places[wrong.argmax()], "its checksum does not match")
        return records

    def _offsets(self, places: np.ndarray) -> np.ndarray:
        return HEADER_BYTES + (places & (2**POSITION_BITS - 1)) * self._record.itemsize

    def damaged(self, place: np.ndarray, cause: str) -> StorageError:
        """Return the error for a record that cannot be read, with its file and offset."""
        path = self._paths[int(place >> POSITION_BITS)]
        return StorageError(
            f"Cannot read the row at byte {self._offsets(place)} of {path}: {cause}. "
            "Check the disk and that nothing else writes to storage.dir, then train again."
        )


class FrozenLog(LogReader):
    """A reader for another thread, which holds segments open so that they outlast their compaction."""

    def __init__(self, disk: Disk, record: np.dtype, segments: dict[int, Segment]) -> None:
        super().__init__(disk, record)
        for number, segment in segments.items():
            with disk_errors(segment.path, "hold open"):
                self._fds[number], self._paths[number] = os.dup(segment.fd), segment.path

    def close(self) -> None:
        for number in self._paths:
            os.close(self._fds[number])


class Log(LogReader):
    """An append-only log of records, in segment files that it creates and deletes."""

    def __init__(self, disk: Disk, name: str, record: np.dtype) -> None:
        super().__init__(disk, record)
        self.segments: dict[int, Segment] = {}
        self.records, self._name, self._created = 0, name, 0
        self._active: int | None = None

    def freeze(self, numbers: Sequence[int]) -> FrozenLog:
        """Return a reader of these segments that works even after they are deleted. The caller must close it."""
        return FrozenLog(self._disk, self._record, {number: self.segments[number] for number in numbers})

    def append(self, records: np.ndarray, segment_capacity: int) -> np.ndarray:
        """Append records, and return their places. Any new segment has room for `segment_capacity` records."""
        places = np.empty(len(records), np.int64)
        done = 0
        while done < len(records):
            if self._active is None:
                self._active = self._create(min(segment_capacity, 2**POSITION_BITS))
            segment = self.segments[self._active]
            part = records[done : done + segment.capacity - segment.records]
            first = (self._active << POSITION_BITS) + segment.records
            with self._disk.io_context() as io:
                segment.append(part, io)
            places[done : done + len(part)] = np.arange(first, first + len(part))
            done, self.records = done + len(part), self.records + len(part)
            if segment.records == segment.capacity:
                self._active = None
        return places

    def _create(self, capacity: int) -> int:
        number = next((number for number in range(MAX_SEGMENTS) if number not in self.segments), None)
        if number is None:
            raise StorageError(f"{self._disk.folder} holds the most rows that one shard can. Add workers.")
        self._created += 1
        path = self._disk.folder / f"{self._name}-{self._created:08d}.segment"
        self.segments[number] = Segment(self._disk, path, self._record.itemsize, capacity)
        self._fds[number], self._paths[number] = self.segments[number].fd, path
        return number

    def seal(self, number: int) -> None:
        """Stop appending to this segment."""
        if self._active == number:
            self._active = None

    def delete(self, number: int) -> None:
        """Delete a segment and its file."""
        self.seal(number)
        segment = self.segments.pop(number)
        self.records -= segment.records
        segment.delete()
