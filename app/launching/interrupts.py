"""Ctrl-C and SIGTERM during a run. `ray job stop` and Kubernetes send SIGTERM, which should end it as tidily."""

import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType

from ..system.process import on_main_thread

SAVING = "Saving a checkpoint, then stopping. Interrupt again to stop without it."


def _raise_interrupt() -> None:
    raise KeyboardInterrupt


class Interrupts:
    """Turns both signals into KeyboardInterrupt, except while a launcher has a better way to stop.

    Args:
        repeated: What the user repeats in order to resume, for the message.
    """

    def __init__(self, repeated: str = "command") -> None:
        self.repeated = repeated
        self.received: list[int] = []
        self._action: Callable[[], None] = _raise_interrupt

    def listen(self) -> None:
        """Take both signals. Off the main thread this does nothing, since they belong to the main thread's work."""
        if on_main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                signal.signal(number, self._on_signal)

    @contextmanager
    def calling(self, action: Callable[[], None]) -> Iterator[None]:
        """Call `action` on the main thread for each signal, in place of raising."""
        self._action = action
        try:
            yield
        finally:
            self._action = _raise_interrupt

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        self.received.append(number)
        self._action()
