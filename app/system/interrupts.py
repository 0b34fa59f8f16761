"""Holds back Ctrl-C, and the signals that warn of a job's end, during work that must not stop halfway."""

import signal
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

from .process import on_main_thread

_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2)


@contextmanager
def deferring_interrupts() -> Iterator[None]:
    """Call the Python handler of such a signal that arrives in the block only when the block has ended."""
    with ExitStack() as stack:
        for number in _SIGNALS if on_main_thread() else ():
            if callable(handler := signal.getsignal(number)):
                stack.enter_context(_deferring(number, handler))
        yield


@contextmanager
def _deferring(number: int, handler: Callable[..., object]) -> Iterator[None]:
    arrived: list[tuple] = []
    signal.signal(number, lambda *arguments: arrived.append(arguments))
    try:
        yield
    finally:
        signal.signal(number, handler)
        if arrived:
            handler(*arrived[0])
