"""Takes what Embank logs in a worker, a shard actor or a scorer to the driver's log."""

import logging
import threading
from collections.abc import Callable

from ..tracking.failures import Failures


class _Forwarder(logging.Handler):
    def __init__(self, send: Callable[[int, str], object]) -> None:
        super().__init__()
        self._send = send

    def emit(self, record: logging.LogRecord) -> None:
        self._send(record.levelno, self.format(record))


def forward_log(send: Callable[[int, str], object]) -> None:
    """Hands each line's level and text to `send`, on the thread that logged it. A thread that dies gets a line too.

    Left to Ray, a line would show once for each process, with any credentials in it, or not at all if the run ends.
    """
    log = logging.getLogger("embank")
    log.handlers, log.propagate = [_Forwarder(send)], False
    log.setLevel(logging.INFO)
    threading.excepthook = Failures().of_thread
