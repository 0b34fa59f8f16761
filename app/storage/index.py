"""A compact hash map from (table, id) to a number below 2**32 - 1, worked a batch at a time."""

import math
import mmap
from collections.abc import Iterator
from functools import partial
from itertools import pairwise

import numpy as np

from ..kernels.copying import AHEAD, address_of, prefetch_bytes
from ..kernels.hashing import U64, hash_key
from ..kernels.jit import kernel
from ..kernels.parallel import CACHE_MISS, in_parallel, parallel_for, part_of, threads_for
from ..system.memory import map_pages

# 14 bytes. `value` is the number plus one, so that zero marks a free entry and no id is reserved.
_ENTRY = np.dtype([("id", "<i8"), ("value", "<u4"), ("table", "<u2")])
_MOVE_ENTRIES = 2**20  # A whole number of huge pages.


class Index:
    """A hash map from (table, id) to a number, by open addressing with linear probing.

    `max_load` trades memory for speed, and `growth` is the factor by which the map grows. The caller promises never to
    hold more than `most` keys, so the map does not grow beyond that.

    A large batch is worked on several threads. To change the map, each takes the keys of one region of it.
    """

    def __init__(self, max_load: float, growth: float, most: float = math.inf) -> None:
        self._max_load, self._growth, self._most = max_load, growth, most
        self._count = 0
        self._allocate(256)

    def __len__(self) -> int:
        return self._count

    def get(self, tables: np.ndarray, ids: np.ndarray) -> np.ndarray:
        """Return each key's number, or -1 for a key that is absent."""
        numbers = np.empty(len(ids), np.int64)
        parallel_for(_get, CACHE_MISS * len(ids), self._entries, *as_keys(tables, ids), numbers)
        return numbers

    def put(self, tables: np.ndarray, ids: np.ndarray, numbers: np.ndarray) -> np.ndarray:
        """Set each key's number. Return the number that it had before, or -1."""
        self.reserve(int(min(self._count + len(ids), self._most)))
        before = np.empty(len(ids), np.int64)
        arrays = self._entries, *as_keys(tables, ids), np.ascontiguousarray(numbers, np.int64), before
        fences = _fences(self._entries, threads_for(CACHE_MISS * len(ids)))
        for left_over in in_parallel([partial(_put_between, *region, *arrays) for region in pairwise(fences)]):
            _put(left_over, -1, *arrays)
        self._count += int(np.count_nonzero(before < 0))
        return before

    def reserve(self, count: int) -> None:
        """Make room for `count` keys in all."""
        if count > self._max_load * len(self._entries):
            self._grow(int(min(count * self._growth, self._most) / self._max_load) + 1)

    def items(self) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
        """Yield all entries, in chunks of (tables, ids, numbers)."""
        for start in range(0, len(self._entries), _MOVE_ENTRIES):
            part = self._entries[start : start + _MOVE_ENTRIES]
            used = np.flatnonzero(part["value"])
            yield part["table"][used], part["id"][used], part["value"][used] - 1

    def numbers(self) -> Iterator[np.ndarray]:
        """Yield the numbers of all entries, in chunks."""
        for start in range(0, len(self._entries), _MOVE_ENTRIES):
            values = self._entries["value"][start : start + _MOVE_ENTRIES].copy()
            yield values[values > 0] - 1

    def remove(self, tables: np.ndarray, ids: np.ndarray) -> None:
        """Remove these keys. Absent keys are ignored."""
        fences, keys = _fences(self._entries, threads_for(CACHE_MISS * len(ids))), as_keys(tables, ids)
        removed = in_parallel([partial(_remove_between, *region, self._entries, *keys) for region in pairwise(fences)])
        self._count -= sum(removed)

    def _allocate(self, size: int) -> None:
        self._pages = map_pages(size * _ENTRY.itemsize)
        self._entries = np.frombuffer(self._pages, _ENTRY)

    def _grow(self, size: int) -> None:
        """Move the entries into a new array of `size` entries.

        Entries lie in hash order, so old pages are freed as new ones fill, and memory never doubles.
        """
        pages, entries = self._pages, self._entries
        self._allocate(size)
        for start in range(0, len(entries), _MOVE_ENTRIES):
            part = entries[start : start + _MOVE_ENTRIES]
            _move(part, self._entries)
            pages.madvise(mmap.MADV_DONTNEED, start * _ENTRY.itemsize, part.nbytes)


def as_keys(tables: np.ndarray, ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the keys as contiguous int32 tables and int64 ids, so that each kernel is compiled only once."""
    return np.require(tables, np.int32, ["C", "A", "W"]), np.require(ids, np.int64, ["C", "A", "W"])


@kernel
def _home(size: int, table: int, row_id: int) -> int:
    """Return the position at which probing for a key starts, among `size` entries."""
    return np.int64(np.float64(hash_key(table, row_id) >> U64(12)) * (size / 2.0**52))  # type: ignore[return-value]


@kernel
def _find(entries: np.ndarray, table: int, row_id: int) -> int:
    """Return the position of the key's entry, or of the free entry where it would go."""
    at = _home(len(entries), table, row_id)
    while entries[at].value != 0 and (entries[at].id != row_id or entries[at].table != table):
        at = at + 1 if at + 1 < len(entries) else 0
    return at


@kernel
def _prefetch(entries: np.ndarray, table: int, row_id: int) -> None:
    prefetch_bytes(address_of(entries) + _home(len(entries), np.int64(table), row_id) * entries.itemsize, 65)


@kernel
def _get(part: int, parts: int, entries: np.ndarray, tables: np.ndarray, ids: np.ndarray, numbers: np.ndarray) -> None:
    start, stop = part_of(len(ids), part, parts)
    for i in range(start, stop):
        if i + AHEAD < stop:
            _prefetch(entries, tables[i + AHEAD], ids[i + AHEAD])
        numbers[i] = np.int64(entries[_find(entries, np.int64(tables[i]), ids[i])].value) - 1


def _fences(entries: np.ndarray, regions: int) -> list[int]:
    """Return free entries that cut the map into at most so many regions, with the first one again at the end.

    No probe passes a free entry, so the keys of different regions never meet. The last region wraps around.
    """
    fences = sorted({_next_free(entries, len(entries) * region // regions) for region in range(regions)})
    return [*fences, fences[0]]


@kernel
def _next_free(entries: np.ndarray, at: int) -> int:
    while entries[at].value != 0:
        at = at + 1 if at + 1 < len(entries) else 0
    return at


@kernel
def _keys_between(after: int, fence: int, size: int, tables: np.ndarray, ids: np.ndarray) -> np.ndarray:
    """Return which keys have their home after one fence, and no later than the next. One fence alone holds all."""
    if after == fence:
        return np.arange(len(ids))
    chosen, count = np.empty(len(ids) + 1, np.int64), 0
    for i in range(len(ids)):
        home = _home(size, np.int64(tables[i]), ids[i])
        chosen[count] = i
        count += ((home > after) & (home <= fence)) if after < fence else ((home > after) | (home <= fence))
    return chosen[:count]


@kernel
def _put_between(
    after: int,
    fence: int,
    entries: np.ndarray,
    tables: np.ndarray,
    ids: np.ndarray,
    numbers: np.ndarray,
    before: np.ndarray,
) -> np.ndarray:
    return _put(_keys_between(after, fence, len(entries), tables, ids), fence, entries, tables, ids, numbers, before)


@kernel
def _put(
    keys: np.ndarray,
    fence: int,
    entries: np.ndarray,
    tables: np.ndarray,
    ids: np.ndarray,
    numbers: np.ndarray,
    before: np.ndarray,
) -> np.ndarray:
    """Put these of the keys, but for those that would fill the `fence`, which are returned."""
    left_over = 0
    for turn, i in enumerate(keys):
        if turn + AHEAD < len(keys):
            _prefetch(entries, tables[keys[turn + AHEAD]], ids[keys[turn + AHEAD]])
        at = _find(entries, np.int64(tables[i]), ids[i])
        if at == fence:
            keys[left_over] = i
            left_over += 1
            continue
        before[i] = np.int64(entries[at].value) - 1
        entries[at].id, entries[at].table, entries[at].value = ids[i], tables[i], numbers[i] + 1
    return keys[:left_over]


@kernel
def _move(source: np.ndarray, entries: np.ndarray) -> None:
    for i in range(len(source)):
        if source[i].value != 0:
            entries[_find(entries, np.int64(source[i].table), source[i].id)] = source[i]


@kernel
def _remove_between(after: int, fence: int, entries: np.ndarray, tables: np.ndarray, ids: np.ndarray) -> int:
    """Remove the keys of one region, and return how many were there."""
    size, removed = len(entries), 0
    keys = _keys_between(after, fence, size, tables, ids)
    for turn, i in enumerate(keys):
        if turn + AHEAD < len(keys):
            _prefetch(entries, tables[keys[turn + AHEAD]], ids[keys[turn + AHEAD]])
        at = hole = _find(entries, np.int64(tables[i]), ids[i])
        if entries[hole].value == 0:
            continue
        removed += 1
        # Pull later entries of the run back into the hole, unless that would put one before its home.
        while True:
            at = at + 1 if at + 1 < size else 0
            if entries[at].value == 0:
                break
            home = _home(size, np.int64(entries[at].table), entries[at].id)
            stays = hole < home <= at if hole < at else home > hole or home <= at
            if not stays:
                entries[hole] = entries[at]
                hole = at
        entries[hole].value = 0
    return removed
