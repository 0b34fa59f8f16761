"""The sparse-data-dist (SDD) pipeline: each stage works on a later step than the stage after it."""

import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any, Self

from app.background import Background, ClosedError

READ = "read"


class Pipeline:
    """Runs the source and each stage on a thread of its own. Iterating gives what the last stage makes.

    The last stage runs up to `lookahead` steps ahead of the caller, and each other one step ahead of the next.
    """

    def __init__(
        self,
        source: Iterable[Any],
        stages: Mapping[str, Callable[[Any], Any]],
        lookahead: int,
        waits: dict[str, float] | None = None,
    ) -> None:
        self.waits = {} if waits is None else waits
        """Seconds that the caller has waited, by the stage that held the step it was waiting for."""
        self.waits.update(dict.fromkeys([READ, *stages], 0.0) | self.waits)
        self._threads = [Background(_stamped(source), 1, READ)]
        for name, stage in stages.items():
            ahead = lookahead if len(self._threads) == len(stages) else 1
            self._threads.append(Background(_applied(stage, self._threads[-1]), ahead, name))

    def __iter__(self) -> Iterator[Any]:
        while True:
            since = time.perf_counter()
            if (arrival := next(self._threads[-1], None)) is None:
                return
            item, finish_times = arrival
            for name, finished in zip(self.waits, finish_times, strict=True):
                self.waits[name] += max(finished - since, 0)
                since = max(finished, since)
            yield item

    @contextmanager
    def waiting_on(self, stage: str) -> Iterator[None]:
        """For work that a stage has left running."""
        since = time.perf_counter()
        yield
        self.waits[stage] += time.perf_counter() - since

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for thread in self._threads:
            thread.close()

    def join(self) -> None:
        """Waits for the last stage to stop. Earlier ones may be in a collective with a rank that has failed."""
        self._threads[-1].join()


def _stamped(source: Iterable[Any]) -> Iterator[tuple[Any, list[float]]]:
    for item in source:
        yield item, [time.perf_counter()]


def _applied(
    stage: Callable[[Any], Any], arrivals: Iterator[tuple[Any, list[float]]]
) -> Iterator[tuple[Any, list[float]]]:
    with suppress(ClosedError):
        for item, finish_times in arrivals:
            yield stage(item), [*finish_times, time.perf_counter()]
