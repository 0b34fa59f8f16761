"""The sparse-data-dist (SDD) pipeline: each stage works on a later step than the stage after it."""

import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any, Self

from ..system.background import Background, ClosedError
from ..system.stopwatch import Stopwatch

READ = "read"


class Pipeline:
    """Runs the source and each stage on a thread of its own. Iterating yields the last stage's results.

    The last stage runs up to `lookahead` steps ahead of the caller, and every other stage one step ahead of the next.
    An exception in a stage is raised in the thread that iterates.
    """

    def __init__(
        self, source: Iterable[Any], stages: Mapping[str, Callable[[Any], Any]], lookahead: int, stopwatch: Stopwatch
    ) -> None:
        self._stopwatch = stopwatch
        *self._earlier, self._last = READ, *stages
        self._passed = {name: threading.Semaphore(0) for name in (READ, *stages)}
        self._threads = [Background(self._counted(READ, self._read(iter(source))), 1, READ)]
        for name, stage in stages.items():
            items = self._counted(name, self._applied(name, stage, self._threads[-1]))
            self._threads.append(Background(items, lookahead if name == self._last else 1, name))

    def __iter__(self) -> Iterator[Any]:
        """Yield finished steps, and charge each wait to the stage that the next step is in."""
        while True:
            for name in self._earlier:
                with self._stopwatch.waiting_on(name):
                    self._passed[name].acquire()
            with self._stopwatch.waiting_on(self._last):
                item = next(self._threads[-1], None)
            if item is None:
                return
            yield item

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for thread in self._threads:
            thread.close()

    def join(self) -> None:
        """Wait for the last stage to stop. Earlier stages may be stuck in a collective with a failed rank."""
        self._threads[-1].join()

    def _read(self, source: Iterator[Any]) -> Iterator[Any]:
        while True:
            with self._stopwatch.stage(READ):
                item = next(source, None)
            if item is None:
                return
            yield item

    def _applied(self, name: str, stage: Callable[[Any], Any], arrivals: Iterator[Any]) -> Iterator[Any]:
        with suppress(ClosedError):
            for item in arrivals:
                with self._stopwatch.stage(name):
                    result = stage(item)
                yield result

    def _counted(self, name: str, items: Iterator[Any]) -> Iterator[Any]:
        """Pass items on, and signal each one to `__iter__`. The stage's end or failure is signalled too."""
        try:
            for item in items:
                self._passed[name].release()
                yield item
        finally:
            self._passed[name].release()
