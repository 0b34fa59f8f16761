"""Reads rows from an export's files by id. Only the ids are kept in memory, at 8 bytes a row."""

import functools
import itertools
import mmap
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from numba import types

from app.copying import address_of
from app.jit import kernel
from app.serving.description import Precision, Table, damaged, files_of
from app.serving.table_files import decode, id_column, open_file, read_columns, row_bytes, vector_offsets

_pread = types.ExternalFunction("pread", types.intp(types.int32, types.intp, types.intp, types.int64))
_THREADS, _ROWS_PER_THREAD = 16, 2048


@functools.cache
def _readers(_process: int) -> ThreadPoolExecutor:
    """More than there are cores, to keep an SSD busy. A forked server needs its own."""
    return ThreadPoolExecutor(_THREADS, "rows")


class _File:
    def __init__(self, folder: Path, table: Table, number: int, width: int) -> None:
        self.path = folder / table.path(number)
        with open_file(folder, table, number) as file:
            self._firsts, self._offsets = vector_offsets(file.metadata, width)
        ids = read_columns(folder, table, number, [id_column(table)]).column(0).to_numpy()
        # In pages of their own. On the heap, they would keep the freed memory around them from being returned.
        self._ids = np.frombuffer(mmap.mmap(-1, ids.nbytes + 1, mmap.MAP_PRIVATE), np.int64, len(ids))
        self._ids[:] = ids

    def read(self, ids: np.ndarray, places: np.ndarray, stored: np.ndarray) -> None:
        """Into `stored[places]`, for the ids that it has."""
        rows = np.searchsorted(self._ids, ids)
        found = np.flatnonzero(rows < len(self._ids))
        found = found[self._ids[rows[found]] == ids[found]]
        groups = np.searchsorted(self._firsts, rows[found], "right") - 1
        offsets = self._offsets[groups] + (rows[found] - self._firsts[groups]) * stored.shape[1]
        try:
            with self.path.open("rb", buffering=0) as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_RANDOM)
                whole = _read(file.fileno(), offsets, places[found], stored)
        except OSError:
            whole = False
        if not whole:
            raise damaged(self.path)


class TableLookup:
    def __init__(self, folder: Path, table: Table, dtype: Precision) -> None:
        self._dtype, self._bits = dtype, table.stored_bits
        self._width = row_bytes(table.dim, dtype)
        self._file: Callable[[int], _File] = functools.cache(lambda number: _File(folder, table, number, self._width))

    def __call__(self, ids: np.ndarray) -> np.ndarray:
        """float32 [ids, dim]. An id that has no row gives zeros."""
        stored = np.zeros((len(ids), self._width), np.uint8)
        files = files_of(ids, self._bits)
        order = np.argsort(files)
        cuts = np.union1d(np.flatnonzero(np.diff(files[order])) + 1, [*range(0, len(ids), _ROWS_PER_THREAD), len(ids)])
        shares = [order[start:stop] for start, stop in itertools.pairwise(cuts.astype(int))]
        opened = [self._file(int(files[places[0]])) for places in shares]

        def read(file: _File, places: np.ndarray) -> None:
            file.read(ids[places], places, stored)

        each = _readers(os.getpid()).map if len(shares) > 1 else map
        list(each(read, opened, shares))
        return decode(stored, self._dtype)


@kernel
def _read(descriptor: int, offsets: np.ndarray, places: np.ndarray, stored: np.ndarray) -> bool:
    width, first = stored.shape[1], address_of(stored)
    for i in range(len(offsets)):
        if _pread(np.int32(descriptor), first + places[i] * width, width, offsets[i]) != width:
            return False
    return True
