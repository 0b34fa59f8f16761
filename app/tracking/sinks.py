"""Passes each event to all of a run's sinks, so that one which fails costs only its own output."""

from .events import Event, Sink
from .failures import Failures


class Sinks:
    """All of a run's sinks. A sink that has failed is reported once, and still gets the later events."""

    def __init__(self) -> None:
        self._sinks: list[tuple[Sink, str]] = []
        self._failures = Failures()

    def add(self, sink: Sink, output: str) -> None:
        """Add a sink. `output` names what it makes, such as "The report", for the warning if it fails."""
        self._sinks.append((sink, f"{output} will be incomplete"))

    def send(self, event: Event) -> None:
        for sink, loss in self._sinks:
            with self._failures.losing(loss):
                sink.send(event)

    def close(self, status: str) -> None:
        for sink, loss in self._sinks:
            with self._failures.losing(loss):
                sink.close(status)
