"""An actor beside the driver. It outlives the workers, and carries events up from them and orders down."""

import time
from dataclasses import dataclass

from app.errors import EmbankError, TransientError
from app.tracking.events import Event, Saved, Started


@dataclass(frozen=True)
class Orders:
    failed: bool
    """The run is over."""
    broken: bool
    """This attempt is over, and another may follow."""
    save: bool
    stop: bool


@dataclass(frozen=True)
class News:
    events: list[Event]
    failure: EmbankError | None
    silent_seconds: float


class Mailbox:
    def __init__(self, max_restarts: int) -> None:
        self._events: list[Event] = []
        self._failure: EmbankError | None = None
        self._max_restarts, self._fruitless, self._checkpoint_step = max_restarts, 0, 0
        self._attempt, self._broken, self._cause = 0, 0, "a worker or its node died"
        self._save = self._stop = False
        self._heard = time.monotonic()

    def begin_attempt(self) -> int:
        if self._fruitless > self._max_restarts and self._failure is None:
            self._failure = EmbankError(
                f"Giving up after {self._max_restarts} restarts with no new checkpoint. The last cause: {self._cause}. "
                "Look for memory running out in the Ray dashboard's logs, or raise cluster.max_restarts."
            )
        self._attempt, self._fruitless = self._attempt + 1, self._fruitless + 1
        return self._attempt

    def post(self, attempt: int, rank: int, events: list[Event], error: EmbankError | None) -> Orders:
        current = attempt == self._attempt
        if current:
            self._events += events
            step = max((event.step for event in events if isinstance(event, Saved | Started)), default=0)
            if step > self._checkpoint_step:
                self._checkpoint_step, self._fruitless = step, 1
            if isinstance(error, TransientError):
                self._broken, self._cause = attempt, str(error).rstrip(".")
            elif self._failure is None:
                self._failure = error
        save = current and rank == 0 and self._save
        if current and rank == 0:
            self._heard, self._save = time.monotonic(), False
        return Orders(self._failure is not None, not current or self._broken == attempt, save, self._stop)

    def collect(self, save: bool, stop: bool) -> News:
        self._save, self._stop = self._save or save, self._stop or stop
        events, self._events = self._events, []
        return News(events, self._failure, time.monotonic() - self._heard)
