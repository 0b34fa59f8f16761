"""Holds Ctrl-C back during work that must not stop halfway."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

from .process import on_main_thread


@contextmanager
def deferring_interrupts() -> Iterator[None]:
    """Call the handler of a SIGINT that arrives in the block only when the block has ended."""
    handler = signal.getsignal(signal.SIGINT)
    if not on_main_thread() or not callable(handler):
        yield
        return
    arrived: list[tuple[int, FrameType | None]] = []
    signal.signal(signal.SIGINT, lambda *arguments: arrived.append(arguments))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if arrived:
            handler(*arrived[0])
