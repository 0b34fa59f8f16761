"""Runs work on other threads. They are daemons, because any of them may be in a collective with a failed rank."""

import queue
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from typing import TypeVar

T = TypeVar("T")


class ClosedError(Exception):
    """Raised from a wait that would never end, because the other side has stopped."""


def in_background(work: Callable[[], T], name: str) -> Future[T]:
    """Start `work` on a new thread of this name, and return the future of its result."""
    outcome: Future[T] = Future()

    def run() -> None:
        try:
            outcome.set_result(work())
        except BaseException as error:
            outcome.set_exception(error)

    threading.Thread(target=run, name=name, daemon=True).start()
    return outcome


class Background(Iterator[T]):
    """Runs an iterator on its own thread, ahead of its reader.

    While the reader works on item `n`, the thread may make items up to `n + ahead`. An error reaches the reader in its
    turn, after every item that came before it.
    """

    def __init__(self, items: Iterable[T], ahead: int, name: str) -> None:
        self._permits = threading.Semaphore(ahead)
        self._ready: queue.SimpleQueue[tuple[T] | BaseException] = queue.SimpleQueue()
        self._closed = False
        self._thread = threading.Thread(target=self._produce, args=(iter(items),), name=name, daemon=True)
        self._thread.start()

    def _produce(self, items: Iterator[T]) -> None:
        try:
            while self._permits.acquire() and not self._closed:
                self._ready.put((next(items),))
        except BaseException as ending:  # StopIteration too.
            self._ready.put(ending)

    def __next__(self) -> T:
        self._permits.release()
        result = self._ready.get()
        if isinstance(result, BaseException):
            self._ready.put(result)
            raise result
        return result[0]

    def close(self) -> None:
        """Stop the thread once its current item is made, and wake the reader with `ClosedError`."""
        self._closed = True
        self._permits.release()
        self._ready.put(ClosedError())

    def join(self, timeout: float | None = None) -> None:
        """Wait for the thread to end, for up to `timeout` seconds."""
        self._thread.join(timeout)
