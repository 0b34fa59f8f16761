"""The stage that each of a rank's threads is in, and the time that the training thread has spent in each."""

import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass

WAITS = ("read", "copy", "route", "prefetch")
"""The pipeline's stages, each on a thread of that name. The training thread is in one while it waits for it."""
COMPUTE = ("pool", "dense", "accumulate", "update", "device", "other")
EXCHANGE, OTHER = "exchange", "other"
PAUSES = ("checkpoint", "evaluate")
STAGES = (*WAITS, *COMPUTE, EXCHANGE, *PAUSES)

Times = list[dict[str, float]]
"""Each rank's seconds in each stage."""


@dataclass(frozen=True)
class Position:
    stage: str
    seconds: float
    """Since the training thread last moved on."""
    waits_for_peers: bool


class Stopwatch:
    """The thread that makes it is the training thread."""

    def __init__(self) -> None:
        self.label: Callable[[str], AbstractContextManager] = nullcontext
        """Wraps each stage, for a profiler."""
        self._stacks: dict[str, list[str]] = defaultdict(list)  # By thread name.
        self._own = self._stacks[threading.current_thread().name]
        self._seconds, self._since = dict.fromkeys(STAGES, 0.0), time.perf_counter()

    @contextmanager
    def stage(self, name: str, label: str | None = None) -> Iterator[None]:
        """Time goes to the innermost stage, except that a pause keeps all of its own. One not in STAGES is untimed."""
        stack = self._stacks[threading.current_thread().name]
        self._charge(stack)
        stack.append(name)
        try:
            with self.label(label or name):
                yield
        finally:
            self._charge(stack)
            stack.pop()

    def waiting_on(self, thread: str) -> AbstractContextManager[None]:
        return self.stage(thread, f"wait for {thread}")

    def read(self) -> dict[str, float]:
        """On the training thread."""
        self._charge(self._own)
        return dict(self._seconds)

    def position(self) -> Position:
        """Where the training thread is, seen from any other."""
        stack = self._own.copy()
        stage = next((name for name in reversed(stack) if name != EXCHANGE), OTHER)
        held = EXCHANGE in stack or EXCHANGE in self._stacks.get(stage, ())
        return Position(stage, time.perf_counter() - self._since, held)

    def _charge(self, stack: list[str]) -> None:
        if stack is not self._own:
            return
        now, name = time.perf_counter(), OTHER
        if stack:
            name = stack[0] if stack[0] in PAUSES else stack[-1]
        if name in self._seconds:
            self._seconds[name] += now - self._since
        self._since = now


def slowest_rank(times: Times) -> int:
    """The rank that the others wait for is the one that waits least for them."""
    return min(range(len(times)), key=lambda rank: times[rank][EXCHANGE])


def shares_of(seconds: dict[str, float]) -> dict[str, float]:
    total = sum(seconds.values()) or 1
    return {stage: spent / total for stage, spent in seconds.items()}
