"""What each Ray Train worker runs, once for each attempt."""

import logging
import socket
import sys
import threading
import time
from concurrent.futures import wait
from typing import Any

import ray
import ray.train.torch
from ray.train.collective import broadcast_from_rank_zero

from app.errors import TransientError
from app.tracking.events import Event, Saved, Summary
from app.workers.backend import RunFailedError
from app.workers.liaison import Liaison
from app.workers.rendezvous import Meeting, listen
from app.workers.supervisor import Assignment, Supervisor, prepare_process

_GRACE_SECONDS, _UNWIND_SECONDS, _ABORT_SECONDS = 1, 10, 30


def run_worker(assignment: Assignment) -> None:
    """Returns when training has finished. After any error but a RunFailedError, Ray Train starts another attempt."""
    prepare_process(assignment.working_directory, assignment.cpus)
    _quieten_ray_train()
    rank = ray.train.get_context().get_world_rank()
    listener = listen() if rank == 0 else None
    meeting = _arrange_meeting(assignment, listener)
    shards = _Shards(assignment, meeting) if rank == 0 else None
    device = ray.train.torch.get_device()
    supervisor = Supervisor(assignment, meeting.attempt, rank, lambda: meeting.join(rank, listener), device)
    liaison, finished = Liaison(rank, supervisor.host.save.set), threading.Event()

    def on_events(events: list[Event]) -> None:
        for event in events:
            if isinstance(event, Saved):
                liaison.saved.put(event)
            elif isinstance(event, Summary):
                finished.set()
        if shards:
            shards.check()

    orders = supervisor.watch(on_events)
    if orders.broken and not orders.failure:
        time.sleep(_GRACE_SECONDS)  # The peer that went away may be about to say why.
        if not (orders := supervisor.post([], None)).failure:
            raise TransientError("A worker, a shard or a server was lost.")
    if orders.failure:
        wait([supervisor.outcome], _UNWIND_SECONDS)  # So that it removes its scratch files.
        time.sleep(_GRACE_SECONDS)  # And the others theirs, since Ray Train kills them once one has raised.
        raise RunFailedError(orders.failure)
    liaison.close()
    if rank == 0 and not finished.is_set():
        ray.get(assignment.mailbox.confirm_stop.remote())
        time.sleep(_ABORT_SECONDS)  # The driver aborts the run, so that Ray Train does not record it as finished.


def _quieten_ray_train() -> None:
    """It echoes every report, whatever its log level, and the tracebacks of errors that the driver explains."""

    def is_news(record: logging.LogRecord) -> bool:
        message = str(record.msg)
        if message.startswith("Error in training function"):
            return not isinstance(sys.exception(), RunFailedError | TransientError)
        return not message.startswith("Reporting training result")

    for name in (None, "ray.train"):
        for handler in logging.getLogger(name).handlers:
            if isinstance(handler, logging.StreamHandler):  # Its log files keep everything.
                handler.addFilter(is_news)


def _arrange_meeting(assignment: Assignment, listener: socket.socket | None) -> Meeting:
    """The first rank has the listener, and begins the attempt."""
    cluster, values = assignment.job.config.cluster, None
    if listener:
        attempt, workers = ray.get(assignment.mailbox.begin_attempt.remote()), ray.train.get_context().get_world_size()
        values = attempt, *listener.getsockname()[:2], workers, cluster.shard_actors, cluster.timeout_seconds
    # As plain values, or the actor that passes them on would spend seconds importing torch.
    return Meeting(*broadcast_from_rank_zero(values))


class _Shards:
    """Calls the shard actors to a meeting, and notices one that Ray has since rebuilt."""

    def __init__(self, assignment: Assignment, meeting: Meeting) -> None:
        self._actors, self._attempt = assignment.shards, meeting.attempt
        ray.get([actor.serve.remote(assignment, meeting) for actor in self._actors])
        self._asked: list[Any] = []

    def check(self) -> None:
        if self._asked:
            answered, self._asked = ray.wait(self._asked, num_returns=len(self._asked), timeout=0)
            if any(attempt != self._attempt for attempt in ray.get(answered)):
                raise TransientError("A shard actor died.")
        self._asked = self._asked or [actor.attempt.remote() for actor in self._actors]
