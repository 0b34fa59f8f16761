"""An actor beside the driver that carries events from the workers, and news of a failure between them."""

from app.errors import EmbankError
from app.tracking.events import Event


class Mailbox:
    def __init__(self) -> None:
        self._events: list[Event] = []
        self._failure: EmbankError | None = None

    def post(self, events: list[Event], failure: EmbankError | None) -> bool:
        """Returns whether any worker has failed."""
        self._events += events
        self._failure = self._failure or failure
        return self._failure is not None

    def collect(self) -> tuple[list[Event], EmbankError | None]:
        events, self._events = self._events, []
        return events, self._failure
