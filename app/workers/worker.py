"""What each Ray Train worker runs, once for each attempt."""

import dataclasses
import time
from concurrent.futures import wait
from typing import Any

import ray
import ray.train.torch
from ray.train.collective import broadcast_from_rank_zero

from app.errors import TransientError
from app.tracking.events import Event, Saved
from app.workers.liaison import Liaison
from app.workers.rendezvous import Meeting, listen
from app.workers.supervisor import Assignment, Supervisor, prepare_process

_GRACE_SECONDS, _UNWIND_SECONDS = 1, 10


def run_worker(assignment: Assignment) -> None:
    """Raising makes Ray Train start another attempt. Returning ends the run."""
    prepare_process(assignment.working_directory, assignment.cpus)
    context, cluster = ray.train.get_context(), assignment.job.config.cluster
    rank, listener, meeting = context.get_world_rank(), None, None
    if rank == 0:
        listener, attempt = listen(), ray.get(assignment.mailbox.begin_attempt.remote())
        address, port = listener.getsockname()[:2]
        meeting = Meeting(
            attempt, address, port, context.get_world_size(), cluster.shard_actors, cluster.timeout_seconds
        )
    # As plain values, or the actor that passes them on would spend seconds importing torch.
    meeting = Meeting(*broadcast_from_rank_zero(meeting and dataclasses.astuple(meeting)))
    shards = _Shards(assignment, meeting) if rank == 0 else None
    supervisor = Supervisor(
        assignment,
        meeting.attempt,
        rank,
        lambda: meeting.join(rank, listener),
        ray.train.torch.get_device(),
    )
    liaison = Liaison(rank, supervisor.host.save.set)

    def on_events(events: list[Event]) -> None:
        for event in events:
            if isinstance(event, Saved):
                liaison.saved.put(event)
        if shards:
            shards.check()

    orders = supervisor.watch(on_events)
    if orders.broken and not orders.failed:
        time.sleep(_GRACE_SECONDS)  # The peer that went away may be about to say why.
        if not supervisor.post([], None).failed:
            raise TransientError("A worker, a shard or a server was lost. Going back to the last checkpoint.")
    if orders.failed or orders.broken:
        wait([supervisor.outcome], _UNWIND_SECONDS)  # So that it removes its scratch files.
    else:
        liaison.close()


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
