"""Host memory: how much is free, and arrays that take it only as they fill."""

import ctypes
import math
import mmap
import os
from contextlib import suppress
from pathlib import Path

import numpy as np
import numpy.typing as npt

_MAP_NORESERVE, _MADV_WIPEONFORK = 0x4000, 18
_LIMIT_FILES = ("memory.max", "memory.high", "memory.limit_in_bytes")


def free_memory(cgroup: Path = Path("/sys/fs/cgroup")) -> int:
    """Return the bytes that this process can still use, within the limits of its cgroup and all cgroups above it."""
    free = 1024 * int(Path("/proc/meminfo").read_text().partition("MemAvailable:")[2].split()[0])
    # Version 2 has one tree, whose controller has no name. Version 1 has a tree for memory.
    for controller, used in (("", "anon"), ("memory", "total_rss")):
        for folder in _own_cgroups(cgroup / controller, controller):
            with suppress(OSError, KeyError):  # This one does not account for memory.
                stat = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
                limits = [path.read_text().strip() for name in _LIMIT_FILES if (path := folder / name).exists()]
                limits.append(stat.get("hierarchical_memory_limit", "max"))
                free = min([free, *(int(limit) - int(stat[used]) for limit in limits if limit.isdigit())])
    return max(free, 0)


def _own_cgroups(mount: Path, controller: str) -> list[Path]:
    """Return the folders from the mount down to this process's cgroup."""
    names = list[str]()
    with suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if controller in controllers.split(","):
                names = [name for name in path.split("/") if name not in ("", "..")]
    # A container may be told its whole path, though only the end of that is mounted.
    while names and not os.path.isdir(mount.joinpath(*names)):
        del names[0]
    return [mount.joinpath(*names[:depth]) for depth in range(len(names) + 1)]


def map_pages(size: int) -> mmap.mmap:
    """Map `size` bytes of zeroed, page-aligned memory, which costs nothing until it is written."""
    pages = mmap.mmap(-1, max(size, 1), mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_NORESERVE)
    with suppress(OSError):  # Huge pages speed up random access, but a kernel may lack them.
        pages.madvise(mmap.MADV_HUGEPAGE)
    return pages


def lazy_zeros(shape: tuple[int, ...], dtype: npt.DTypeLike, wipe_on_fork: bool = False) -> np.ndarray:
    """Return a page-aligned array of zeros, whose pages take memory only once they are written.

    With `wipe_on_fork`, a fork sees zeros. Otherwise it keeps the old copy of every page that this process changes.
    """
    pages = map_pages(math.prod(shape) * np.dtype(dtype).itemsize)
    if wipe_on_fork:
        with suppress(OSError):  # It only saves memory, and a kernel may lack it.
            pages.madvise(_MADV_WIPEONFORK)
    return np.ndarray(shape, dtype, pages)


def keep_freed_memory() -> None:
    """Make glibc keep freed memory for reuse, in the whole process.

    Left alone, glibc hands each step's arrays back to the kernel, which zeroes them again for the next step.
    """
    trim_threshold, top_pad, mmap_threshold = -1, -2, -3
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        for setting, size in ((trim_threshold, 2**28), (top_pad, 2**26), (mmap_threshold, 2**25)):
            mallopt(setting, size)


def return_freed_memory() -> None:
    """Hand the free memory in glibc's heaps back to the kernel.

    Arrays of ever new sizes leave holes in those heaps, which count as used until they are trimmed.
    """
    if malloc_trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        malloc_trim(0)
