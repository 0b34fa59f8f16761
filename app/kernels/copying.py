"""Copies scattered rows and runs of values, at the speed of memory and without the GIL."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from .jit import kernel
from .parallel import CACHE_MISS, parallel_for, part_of

AHEAD = 12
"""The prefetch distance: how many items ahead a kernel asks the processor for scattered memory."""
_IN_ORDER = np.empty(0, np.int64)
_BYTES = ir.IntType(8).as_pointer()


@intrinsic
def copy_bytes(_context: Any, target: Any, source: Any, size: Any) -> Any:
    """Copy `size` bytes between two addresses, as `memcpy` does. Only a kernel can call it."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        cgutils.raw_memcpy(builder, *(builder.inttoptr(at, _BYTES) for at in arguments[:2]), arguments[2], 1)

    return types.void(types.intp, types.intp, types.intp), emit


@intrinsic
def _hint(_context: Any, address: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        word = ir.IntType(32)
        kind = ir.FunctionType(ir.VoidType(), [_BYTES, word, word, word])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        builder.call(function, [builder.inttoptr(arguments[0], _BYTES), word(0), word(3), word(1)])

    return types.void(types.intp), emit


@kernel
def address_of(array: np.ndarray) -> int:
    """Return the address of an array's first element."""
    return types.int64(array.ctypes.data)


@kernel
def prefetch_bytes(address: int, size: int) -> None:
    """Ask the processor to prefetch `size` bytes from `address`, or the first 512 of them."""
    for at in range(address, address + min(size, 512), 64):
        _hint(at)


def bytes_of(records: np.ndarray) -> np.ndarray:
    """View contiguous records as uint8 [records, bytes]."""
    return records.view(np.uint8).reshape(len(records), records.itemsize)


def copy_rows(target: np.ndarray, to: np.ndarray | None, source: np.ndarray, rows: np.ndarray | None) -> None:
    """Copy `source[rows]` to `target[to]`, byte for byte. None stands for every row in order.

    If the rows of the two arrays differ in size, the smaller size is copied. Each row must be contiguous, and the row
    numbers are not checked. Those of the target must be distinct.
    """
    size = min(array.shape[1] * array.itemsize for array in (target, source))
    count = len(to if to is not None else rows if rows is not None else source)
    to, rows = (_IN_ORDER if numbers is None else np.ascontiguousarray(numbers, np.int64) for numbers in (to, rows))
    places = target.ctypes.data, target.strides[0], to, source.ctypes.data, source.strides[0], rows
    parallel_for(_copy_rows, count * (CACHE_MISS + size // 4), *places, count, size)


@kernel
def _copy_rows(
    part: int,
    parts: int,
    target: int,
    target_stride: int,
    to: np.ndarray,
    source: int,
    source_stride: int,
    rows: np.ndarray,
    count: int,
    size: int,
) -> None:
    for i in range(*part_of(count, part, parts)):
        if i + AHEAD < len(to):
            prefetch_bytes(target + to[i + AHEAD] * target_stride, size)
        if i + AHEAD < len(rows):
            prefetch_bytes(source + rows[i + AHEAD] * source_stride, size)
        copy_bytes(
            target + (to[i] if len(to) else i) * target_stride,
            source + (rows[i] if len(rows) else i) * source_stride,
            size,
        )


def gather_runs(source: np.ndarray, starts: np.ndarray, lengths: np.ndarray, places: np.ndarray) -> np.ndarray:
    """Return the runs end to end, copied on several threads. `places` has where each begins, and the last one's end."""
    target = np.empty(places[-1], source.dtype)
    parallel_for(_copy_part_of_runs, 8 * len(target), source, starts, lengths, target, places)
    return target


@kernel
def _copy_part_of_runs(
    part: int,
    parts: int,
    source: np.ndarray,
    starts: np.ndarray,
    lengths: np.ndarray,
    target: np.ndarray,
    places: np.ndarray,
) -> None:
    start, stop = part_of(len(lengths), part, parts)
    copy_runs(source, starts[start:stop], lengths[start:stop], target, places[start:stop])


@kernel
def copy_runs(
    source: np.ndarray, starts: np.ndarray, lengths: np.ndarray, target: np.ndarray, places: np.ndarray
) -> None:
    """Copy each run `i` of `lengths[i]` values from `source[starts[i]:]` to `target[places[i]:]`.

    Both arrays must be contiguous and of one type. The bounds are not checked.
    """
    size, origin, destination = source.itemsize, address_of(source), address_of(target)
    for run in range(len(lengths)):
        if run + AHEAD < len(lengths):
            prefetch_bytes(origin + starts[run + AHEAD] * size, lengths[run + AHEAD] * size)
        copy_bytes(destination + places[run] * size, origin + starts[run] * size, lengths[run] * size)
