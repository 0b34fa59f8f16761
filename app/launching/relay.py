"""The driver's watch over a run: it passes on events, and turns Ctrl-C and silence into orders."""

import logging
import threading
import traceback
from collections.abc import Callable
from typing import Protocol

from ..config.schema import ClusterConfig
from ..errors import EmbankError
from ..tracking.events import Evaluating, Event, Interrupted, Progress, Started
from ..tracking.failures import Failures
from .interrupts import SAVING
from .mailbox import News
from .stalls import StallWatch

_COLLECT_SECONDS = 0.5
_QUIET_SECONDS, _ABORT_SECONDS = 10, 30

log = logging.getLogger(__name__)


class Controller(Protocol):
    """What starts and restarts the workers. Ending it ends the main thread's wait for them."""

    def abort(self) -> None:
        """Ask it to end the workers, without waiting."""

    def kill(self) -> None:
        """End it, if it does not listen."""


class Relay:
    """Watches on a thread of its own, from `start` to `close`. `failure` then says why the run failed, if it did.

    Args:
        collect: Calls `Mailbox.collect`, wherever the mailbox is.
        send: Takes each of the first rank's events.
    """

    def __init__(self, collect: Callable[[bool], News], send: Callable[[Event], None], config: ClusterConfig) -> None:
        self.failure: EmbankError | None = None
        self.started = self.aborting = False
        self._collect_news, self._send, self._timeout = collect, send, config.timeout_seconds
        self._stalls = StallWatch(config.stall_seconds)
        self.stopping = self._training = False
        self._failures = Failures()
        self._ended = threading.Event()
        self._thread = threading.Thread(target=self._run, name="relay", daemon=True)

    def start(self, controller: Controller) -> None:
        self._controller = controller
        self._thread.start()

    def close(self) -> None:
        """Returns once the last events have been passed on."""
        self._ended.set()
        if self._thread.is_alive():
            self._thread.join()

    def interrupt(self) -> None:
        """The first signal asks for a checkpoint, if steps are being trained. The next aborts, and the next kills."""
        if not self._thread.is_alive():
            raise KeyboardInterrupt
        if self.aborting:
            self._controller.kill()
        elif self.stopping or not self._training:
            self._abort(None)
        else:
            self.stopping = True
            self._pass_on(Interrupted())
            log.warning(SAVING)

    def _run(self) -> None:
        try:
            while not self._ended.wait(_COLLECT_SECONDS):
                self._check_silence(self._collect())
            self._collect()
        except EmbankError as error:
            self._abort(error)
        except Exception:
            self._abort(EmbankError(f"The driver's watch over the run failed.\n{traceback.format_exc().rstrip()}"))

    def _collect(self) -> float:
        """Returns for how many seconds the workers have been silent."""
        news = self._collect_news(self.stopping)
        self.failure = self.failure or news.failure
        for level, line in news.lines:
            log.log(level, "%s", line)
        for event in news.events:
            if isinstance(event, Started | Progress | Evaluating):
                self._training = isinstance(event, Progress) or (isinstance(event, Evaluating) and not event.last)
            self.started = True
            self._pass_on(event)
        self._training = self._training and not news.stopped
        if not self._ended.is_set() and (stall := self._stalls.check(news.heartbeats)):
            log.warning("%s", stall)
        return news.silent_seconds

    def _pass_on(self, event: Event) -> None:
        try:
            self._send(event)
        except EmbankError as error:
            self._abort(error)
        except Exception as error:
            self._failures.report(f"The status, the report and the metrics lack {type(event).__name__} events", error)

    def _check_silence(self, seconds: float) -> None:
        if seconds > _QUIET_SECONDS:
            self._training = False
        if self.aborting:
            return
        if seconds > self._timeout:
            self._abort(
                EmbankError(
                    f"No workers ran for {self._timeout:g} s (cluster.timeout_seconds). Check that the cluster "
                    "has room for cluster.workers and the shard actors, then run again."
                )
            )
        elif self.stopping and not self._training:
            self._abort(None)

    def _abort(self, failure: EmbankError | None) -> None:
        self.failure = self.failure or failure
        if not self.aborting and not self._ended.is_set():
            self.aborting = True
            self._controller.abort()
            threading.Thread(target=self._kill_if_deaf, name="abort", daemon=True).start()

    def _kill_if_deaf(self) -> None:
        """Ray Train's controller takes no call while it waits for workers to start, which may never end."""
        if not self._ended.wait(_ABORT_SECONDS):
            self._controller.kill()
