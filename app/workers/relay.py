"""The driver's watch over a run: it passes on events, and turns Ctrl-C, new nodes and silence into orders."""

import logging
import signal
import threading
from collections.abc import Callable
from contextlib import suppress
from types import FrameType
from typing import Any

import ray

from app.config.schema import ClusterConfig
from app.errors import EmbankError
from app.tracking.events import Evaluating, Event, Interrupted, Progress, Saved, Started
from app.workers.node_watch import NodeWatch
from app.workers.stalls import StallWatch

_COLLECT_SECONDS = 0.5
_QUIET_SECONDS = 10

log = logging.getLogger(__name__)


class Relay:
    def __init__(self, mailbox: Any, send: Callable[[Event], None], config: ClusterConfig) -> None:
        self.failure: EmbankError | None = None
        self._mailbox, self._send, self._timeout = mailbox, send, config.timeout_seconds
        self._nodes = NodeWatch() if config.min_workers < config.max_workers else None
        self._stalls = StallWatch(config.stall_seconds)
        self._stopping = self._training = self._aborting = False
        self.started = False
        self._ended = threading.Event()
        self._thread = threading.Thread(target=self._run, name="relay", daemon=True)
        self._thread.start()

    def take_signals(self, abort: Callable[[int, FrameType | None], Any]) -> None:
        """The first signal asks for a checkpoint, if steps are being trained. Otherwise it aborts."""

        def handle(number: int, frame: FrameType | None) -> None:
            if self._stopping or self._aborting or not self._training:
                self._aborting = True
                abort(signal.SIGINT, frame)
            else:
                self._stopping = True
                self._send(Interrupted())
                log.warning("Saving a checkpoint, then stopping. Interrupt again to stop without it.")

        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, handle)

    def close(self) -> None:
        self._ended.set()
        self._thread.join()
        with suppress(ray.exceptions.RayError):
            self._collect()

    def _run(self) -> None:
        while not self._ended.wait(_COLLECT_SECONDS):
            try:
                silence = self._collect()
            except ray.exceptions.RayError as error:
                self._abort(EmbankError(f"Lost the run's mailbox actor ({type(error).__name__}). Run again to resume."))
                return
            if silence > _QUIET_SECONDS:
                self._training = False
            if silence > self._timeout:
                self._abort(
                    EmbankError(
                        f"No workers ran for {self._timeout:g} s (cluster.timeout_seconds). Check that the cluster "
                        "has room for cluster.workers and the shard actors, then run again."
                    )
                )
            elif self._stopping and not self._training:
                self._abort(None)

    def _collect(self) -> float:
        save = self._nodes is not None and self._nodes.wants_checkpoint(self._training)
        news = ray.get(self._mailbox.collect.remote(save, self._stopping))
        self.failure = self.failure or news.failure
        for event in news.events:
            if isinstance(event, Started | Progress | Evaluating):
                self._training = isinstance(event, Progress) or (isinstance(event, Evaluating) and not event.last)
            elif isinstance(event, Saved) and self._nodes is not None:
                self._nodes.saved()
            self.started = True
            self._send(event)
        self._training = self._training and not news.stopped
        if not self._ended.is_set() and (stall := self._stalls.check(news.sightings)):
            log.warning("%s", stall)
        return news.silent_seconds

    def _abort(self, failure: EmbankError | None) -> None:
        if not self._aborting:
            self.failure, self._aborting = self.failure or failure, True
            signal.raise_signal(signal.SIGINT)
