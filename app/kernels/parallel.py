"""Spreads CPU work over as many threads as torch has."""

import functools
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any, TypeVar

import numpy as np
from numba import types
from numba.extending import intrinsic

from .jit import kernel

T = TypeVar("T")
CACHE_MISS = 48
"""What a jump to a random place in memory costs, counted in numbers touched."""
_NUMBERS_PER_THREAD = 2**20  # Fewer are done before another thread has woken.


@functools.cache
def _helpers() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(4 * (os.cpu_count() or 1), "kernel")  # Several stages may want all cores at once.


def threads_for(numbers: int) -> int:
    """Return how many threads are worthwhile for a job that touches so many numbers."""
    if numbers < 2 * _NUMBERS_PER_THREAD:
        return 1
    import torch  # Commands that only look at a few rows start sooner without it.

    return min(torch.get_num_threads(), numbers // _NUMBERS_PER_THREAD)


def in_parallel(calls: Sequence[Callable[[], T]]) -> list[T]:
    """Make the calls on several threads, and return their results. This thread makes those that no other has begun."""
    others = [_helpers().submit(call) for call in calls[1:]]
    try:
        first = calls[0]()
        return [
            first,
            *(call() if other.cancel() else other.result() for call, other in zip(calls[1:], others, strict=True)),
        ]
    except BaseException:
        wait([other for other in others if not other.cancel()])
        raise


def parallel_for(kernel: Callable[..., T], numbers: int, *arguments: Any) -> list[T]:
    """Return the results of `kernel(part, parts, *arguments)` for each part, which run on several threads.

    `numbers` is the size of the whole job, in numbers touched. It decides how many parts are worthwhile.
    """
    if (parts := threads_for(numbers)) == 1:
        return [kernel(0, 1, *arguments)]
    return in_parallel([functools.partial(kernel, part, parts, *arguments) for part in range(parts)])


@kernel
def part_of(count: int, part: int, parts: int) -> tuple[int, int]:
    """Return the start and stop of one of the even parts of `count` items."""
    return count * part // parts, count * (part + 1) // parts


@intrinsic
def take_next(_context: Any, counter: Any) -> Any:
    """Return `counter[0]` and add one to it, atomically, so that threads can share tasks. Only a kernel can call it."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        address = context.make_array(signature.args[0])(context, builder, arguments[0]).data
        return builder.atomic_rmw("add", address, context.get_constant(types.int64, 1), "monotonic")

    return types.int64(counter), emit


def new_counter() -> np.ndarray:
    return np.zeros(1, np.int64)
