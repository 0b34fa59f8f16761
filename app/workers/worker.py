"""What each Ray Train worker runs: one rank, which trains and hosts a shard."""

import queue
import resource
import socket
import sys
import threading
from concurrent.futures import Future, wait
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import ray
import ray.train.collective
import ray.train.torch
import torch
import torch.distributed as dist

from app.collectives import World
from app.errors import EmbankError
from app.tracking.events import Event
from app.training.job import Job
from app.training.rank import run_job

_POST_SECONDS = 0.5


@dataclass(frozen=True)
class Assignment:
    job: Job
    cpus: float
    working_directory: str
    mailbox: Any


def run_worker(assignment: Assignment) -> None:
    """Supervises the rank from outside, since a rank whose peer has failed is stuck in a collective.

    A failure that the user can mend is posted, not raised: Ray Train would bury it in tracebacks.
    """
    _prepare_process(assignment)
    world, device = _meet_peers(assignment.job), ray.train.torch.get_device()
    events: queue.SimpleQueue[Event] = queue.SimpleQueue()
    outcome: Future[EmbankError | None] = Future()

    def run_rank() -> None:
        try:
            if device.type == "cuda":
                torch.cuda.set_device(device)
            summary = run_job(assignment.job, world, device, events.put)
            if world.rank == 0:
                events.put(summary)
            outcome.set_result(None)
        except EmbankError as error:
            outcome.set_result(error)
        except BaseException as error:
            outcome.set_exception(error)

    threading.Thread(target=run_rank, name="rank", daemon=True).start()
    while True:
        done = bool(wait([outcome], _POST_SECONDS).done)
        failure = outcome.result() if done and not outcome.exception() else None
        posted = [events.get() for _ in range(events.qsize())]
        if ray.get(assignment.mailbox.post.remote(posted, failure)):
            return
        if done:
            outcome.result()
            return


def _prepare_process(assignment: Assignment) -> None:
    sys.path.append(assignment.working_directory)
    torch.set_num_threads(max(1, int(assignment.cpus)))
    with suppress(OSError, ValueError):  # Each segment holds a file open.
        _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


def _meet_peers(job: Job) -> World:
    """The first rank hosts the store, on its node's address alone. Torch's own would listen on every one."""
    context = ray.train.get_context()
    rank, size = context.get_world_rank(), context.get_world_size()
    if size == 1:
        return World()
    address, seconds = ray.util.get_node_ip_address(), job.config.cluster.timeout_seconds
    timeout = timedelta(seconds=seconds)
    if rank == 0:
        listener = socket.create_server((address, 0), family=socket.AF_INET6 if ":" in address else socket.AF_INET)
        port = listener.getsockname()[1]
        store = dist.TCPStore(address, port, size, True, timeout, False, master_listen_fd=listener.detach())
        ray.train.collective.broadcast_from_rank_zero((address, port))
    else:
        host, port = ray.train.collective.broadcast_from_rank_zero(None)
        store = dist.TCPStore(host, port, size, False, timeout)
    return World(rank, size, store, address, seconds, context.get_local_world_size())
