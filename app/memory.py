"""Host memory: how much is free, and arrays that take it only as they fill."""

import ctypes
import math
import mmap
from contextlib import suppress
from pathlib import Path

import numpy as np
import numpy.typing as npt
import psutil

_MAP_NORESERVE = 0x4000
_CGROUP_FILES = (
    ("memory.max", "memory.stat", "anon"),
    ("memory/memory.limit_in_bytes", "memory/memory.stat", "total_rss"),
)


def free_memory(cgroup: Path = Path("/sys/fs/cgroup")) -> int:
    """Bytes that this process can still use, within its container's limit if it has one."""
    free = psutil.virtual_memory().available
    for limit, stat, used in _CGROUP_FILES:
        with suppress(OSError, ValueError, KeyError):  # No such cgroup, or the limit is "max".
            usage = dict(line.split() for line in (cgroup / stat).read_text().splitlines())
            free = min(free, int((cgroup / limit).read_text()) - int(usage[used]))
    return max(free, 0)


def map_pages(size: int) -> mmap.mmap:
    """Zeroed, page-aligned memory that costs nothing until it is written."""
    pages = mmap.mmap(-1, max(size, 1), mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_NORESERVE)
    with suppress(OSError):  # Huge pages speed up random access, but a kernel may lack them.
        pages.madvise(mmap.MADV_HUGEPAGE)
    return pages


def lazy_zeros(shape: tuple[int, ...], dtype: npt.DTypeLike) -> np.ndarray:
    return np.ndarray(shape, dtype, map_pages(math.prod(shape) * np.dtype(dtype).itemsize))


def keep_freed_memory() -> None:
    """Left alone, glibc hands each step's arrays back to the kernel, which zeroes them again for the next step."""
    trim_threshold, top_pad, mmap_threshold = -1, -2, -3
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        for setting, size in ((trim_threshold, 2**28), (top_pad, 2**26), (mmap_threshold, 2**25)):
            mallopt(setting, size)


def return_freed_memory() -> None:
    """Arrays of ever new sizes leave holes in glibc's heaps, which count as used until they are trimmed."""
    if malloc_trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        malloc_trim(0)
