"""Spreads a CPU kernel over as many threads as torch has."""

import functools
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

_NUMBERS_PER_THREAD = 2**20  # Fewer are done before another thread has woken.


@functools.cache
def _helpers() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(os.cpu_count(), "kernel")


def parallel_for(kernel: Callable[..., None], numbers: int, *arguments: Any) -> None:
    """Call `kernel(part, parts, *arguments)` for each part, on several threads, and wait for them all.

    `numbers` is the size of the whole job, in numbers touched. It decides how many parts are worthwhile.
    """
    parts = max(1, min(torch.get_num_threads(), numbers // _NUMBERS_PER_THREAD))
    others = [_helpers().submit(kernel, part, parts, *arguments) for part in range(1, parts)]
    try:
        kernel(0, parts, *arguments)
    finally:
        for other in others:
            other.result()
