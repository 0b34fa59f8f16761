"""Works on several data files at once."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

File = TypeVar("File")
Result = TypeVar("Result")
_MOST_THREADS = 8


def map_files(work: Callable[[File], Result], files: Sequence[File]) -> list[Result]:
    """Apply `work` to each file on a pool of threads, and return the results in order.

    A failure or Ctrl-C is raised without waiting for the files that are under way.
    """
    if len(files) < 2:
        return list(map(work, files))
    pool = ThreadPoolExecutor(min(len(os.sched_getaffinity(0)), _MOST_THREADS), "files")
    try:
        return list(pool.map(work, files))
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
