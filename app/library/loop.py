"""Follows a user's loop from step to step, with or without `prefetch`."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

from ..errors import InputError
from .features import is_features, read_features
from .on_demand import OnDemandStep
from .open_step import OpenStep
from .prefetch import Announcement, Prefetcher
from .sharded import ShardedTables

T = TypeVar("T")
_SECONDS_FOR_PEERS_AT_CLOSE = 5


class Loop:
    """Holds the step under way and the prefetcher, on top of a rank's `tables`. One thread uses it at a time."""

    def __init__(self, tables: ShardedTables) -> None:
        self.tables, self._process = tables, os.getpid()
        self._step: OpenStep | None = None
        self._prefetcher: Prefetcher | None = None
        self._is_prefetching = self._lost_gradients = False

    def current_step(self) -> OpenStep:
        """Return the step under way. Outside `prefetch`, a new one follows each that is over."""
        if self._step is None or (self._step.is_over and not self._is_prefetching):
            self._join_prefetcher()
            self._step, self._lost_gradients = OnDemandStep(self.tables), False
        return self._step

    @property
    def is_inherited(self) -> bool:
        """Whether this is only a copy in a fork, such as a DataLoader's worker."""
        return os.getpid() != self._process

    @property
    def has_gradient(self) -> bool:
        return self._step is not None and self._step.has_gradient

    def check_nothing_was_lost(self) -> None:
        if self._lost_gradients:
            self._lost_gradients = False
            raise InputError(
                "The loop over prefetch() was left before step(), which dropped that step's gradients. "
                "Call step() inside the loop."
            )

    def zero_grad(self) -> None:
        self._lost_gradients = False
        if self._step:
            self._step.zero_grad()

    def prefetch(self, steps: Iterable[T], features_of: Callable[[T], Any]) -> Iterator[T]:
        """Yield each of the steps once its rows are in the cache. The steps are drawn on the calling thread."""
        self._stop_prefetching()
        if self.has_gradient:
            raise InputError("prefetch() began in the middle of a step. First call step() or zero_grad().")
        self._end_step("the start of prefetch()")
        self._join_prefetcher()
        source = iter(steps)
        prefetcher = self._prefetcher = Prefetcher(self.tables)
        self._is_prefetching, self._lost_gradients = True, False
        try:
            for step in self._announced_ahead(source, features_of, prefetcher):
                prefetcher.take(self._begin_step)
                yield step
                if self._prefetcher is not prefetcher or not self._is_prefetching:
                    raise InputError("This loop over prefetch() was ended by load(), close() or another prefetch().")
                if self.has_gradient:
                    raise InputError(
                        "The loop over prefetch() went on without step(). Each of its items is a whole step: to "
                        "accumulate gradients, make each a list of micro-batches. To skip a step, call zero_grad()."
                    )
                self._end_step("the next item of prefetch()")
            prefetcher.take(self._begin_step)  # The end, which the other ranks must have reached too.
        finally:
            if self._prefetcher is prefetcher and not self.is_inherited:
                self._stop_prefetching()

    def close(self) -> None:
        if self.is_inherited:
            return
        try:
            self._stop_prefetching()
            self._end_step("load() or close()")
            if self._prefetcher:
                self.tables.shard.cancel()
                self._prefetcher.join(_SECONDS_FOR_PEERS_AT_CLOSE)
        finally:
            self.tables.close()

    def _announced_ahead(
        self, source: Iterator[T], features_of: Callable[[T], Any], prefetcher: Prefetcher
    ) -> Iterator[T]:
        """Yield the steps some time after announcing them. An error of the user's waits for the steps before it."""
        waiting: deque[T] = deque()
        failure = None
        try:
            for step in source:
                prefetcher.announce(self._announcement(features_of(step)))
                waiting.append(step)
                if len(waiting) > prefetcher.depth:
                    yield waiting.popleft()
        except Exception as error:
            failure = error
        prefetcher.end()
        while waiting:
            yield waiting.popleft()
        if failure:
            raise failure

    def _announcement(self, given: Any) -> Announcement:
        passes = list(given) if isinstance(given, list | tuple | Iterator) else [given]
        try:
            if not passes or not all(map(is_features, passes)):
                found = ", ".join(type(one).__name__ for one in passes[:4]) or "nothing"
                raise InputError(
                    f"prefetch() found {found} where it needs a step's features. Pass features=lambda step: ..., which "
                    "returns what the tables are called with in that step: one dict, or a list with one for each call."
                )
            return Announcement([read_features(one, self.tables.decoder.names, copy=True) for one in passes])
        except InputError as error:
            return Announcement(error=error)

    def _begin_step(self, step: OpenStep) -> None:
        self._step = step

    def _end_step(self, cause: str) -> None:
        if self._step and not self.tables.failure:
            with self.tables.changing():
                self._step.discard(cause)

    def _stop_prefetching(self) -> None:
        if self._prefetcher and self._is_prefetching:
            self._is_prefetching, self._lost_gradients = False, self.has_gradient
            self._prefetcher.stop()
            self._end_step("the end of prefetch()")

    def _join_prefetcher(self) -> None:
        if self._prefetcher:
            self._prefetcher.join()
            self._prefetcher = None
            self.tables.check_intact()
