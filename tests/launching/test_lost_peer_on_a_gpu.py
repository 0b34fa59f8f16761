"""NCCL's kernels wait for a lost peer without end, so the thread that watches a rank must free it."""

import queue
from contextlib import closing

import pytest
import torch
import torch.distributed as dist

from app.distributed.process_group import ProcessGroup, World
from app.errors import TransientError
from app.launching.mailbox import Mailbox
from app.launching.supervisor import Supervisor
from tests.support.absent_cuda import OnGpu, install_cuda, install_nccl


def test_a_rank_that_waits_for_its_gpu_is_freed_when_the_attempt_breaks_and_can_save_nothing(monkeypatch):
    cuda, store, mailbox, waiting = install_cuda(monkeypatch), dist.HashStore(), Mailbox(1), queue.SimpleQueue()
    install_nccl(monkeypatch, lambda nccl: setattr(cuda, "stuck", nccl.aborted))

    def run_job(job, world, device, hooks):
        with closing(world):
            step, checkpoint = ProcessGroup(world, "step"), ProcessGroup(world, "checkpoint")
            step.all_reduce(torch.zeros(1).as_subclass(OnGpu))
            waiting.put(world.rank)
            cuda.stuck.wait()
            checkpoint.all_gather_object("what the aborted collective left")

    def start(rank):
        world = World(rank, 2, store, timeout_seconds=60, gpus=("first", "second"))
        return Supervisor(None, mailbox.post, attempt, rank, lambda: world, torch.device("cpu"))

    monkeypatch.setattr("app.launching.supervisor.run_job", run_job)
    attempt = mailbox.begin_attempt()
    supervisors = [start(0), start(1)]
    assert {waiting.get(timeout=60) for _ in supervisors} == {0, 1}
    mailbox.end_attempt()
    for supervisor in supervisors:
        assert supervisor.watch(lambda events: None).broken
        with pytest.raises(TransientError, match="has left its peers"):
            raise supervisor.outcome.result(timeout=20)
