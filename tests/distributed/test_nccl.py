"""What ranks do around NCCL: with real gloo and a stand-in for NCCL, and with NCCL itself where there are GPUs."""

import threading
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from multiprocessing import get_context

import pytest
import torch
import torch.distributed as dist

from app.distributed.process_group import ProcessGroup, World
from app.errors import EmbankError, TransientError
from app.system.stopwatch import slowest_rank
from tests.support.absent_cuda import OnGpu, install_cuda, install_nccl
from tests.support.ranks import on_threads

GPUS = ("first", "second")
NO_SHARED_MEMORY = """NCCL error in: NCCLUtils.cpp:77, unhandled system error, NCCL version 2.28.9
ncclSystemError: System call (e.g. socket, malloc) or external library call failed or device error.
Last error:
Error while creating shared memory segment /dev/shm/nccl-Ab12Cd (size 9637888)"""


@pytest.fixture
def cuda(monkeypatch):
    return install_cuda(monkeypatch)


def group_of(world):
    return ProcessGroup(replace(world, gpus=GPUS), "step")


def all_reduce(group):
    group.all_reduce(torch.zeros(1).as_subclass(OnGpu))


@pytest.mark.parametrize(
    ("good_calls", "message", "kind", "shown"),
    [
        (0, NO_SHARED_MEMORY, EmbankError, "could not be set up on rank .*shared memory segment /dev/shm/nccl-Ab12Cd"),
        (0, "NCCL error\nncclRemoteError: remote process exited", TransientError, "Lost contact.*process exited"),
        (1, NO_SHARED_MEMORY, TransientError, "Lost contact"),
    ],
    ids=["set-up", "a peer ends during set-up", "later"],
)
def test_a_failed_set_up_is_reported_and_a_lost_peer_is_retried(cuda, monkeypatch, good_calls, message, kind, shown):
    def collective(nccl):
        nccl.calls = getattr(nccl, "calls", 0) + 1
        if nccl.calls > good_calls:
            raise dist.DistBackendError(message)

    def work(world):
        group = group_of(world)
        for _ in range(2):
            all_reduce(group)

    install_nccl(monkeypatch, collective)
    with pytest.raises(EmbankError, match=shown) as raised:
        on_threads(2, work)
    assert type(raised.value) is kind


def test_nccl_is_not_set_up_with_a_peer_that_is_lost(cuda, monkeypatch):
    def work(world):
        group = group_of(world)
        if world.rank == 0:
            all_reduce(group)

    install_nccl(monkeypatch, lambda nccl: None)
    with pytest.raises(TransientError, match="Lost contact"):
        on_threads(2, work)


def test_the_slow_rank_is_found_though_collectives_return_at_once(cuda, monkeypatch):
    def collective(nccl):
        cuda.now += 1000 if nccl.rank == 0 else 0  # The first rank's GPU waits for the second's.

    def work(world):
        group, stopwatch = group_of(world), world.stopwatch
        all_reduce(group)
        before = stopwatch.read()
        with stopwatch.stage("evaluate"):
            all_reduce(group)
        with stopwatch.waiting_on("device"):
            pass
        paused = stopwatch.read()
        assert paused["exchange"] == before["exchange"]
        all_reduce(group)
        with stopwatch.waiting_on("device"):
            time.sleep(0.2)
        return {stage: seconds - paused[stage] for stage, seconds in stopwatch.read().items()}

    install_nccl(monkeypatch, collective)
    waiting, slow = times = on_threads(2, work)
    assert waiting["device"] == pytest.approx(0)
    assert 0.2 <= waiting["exchange"] < 1000
    assert slow["device"] >= 0.2
    assert slowest_rank(times) == 1


def test_a_rank_whose_gpu_is_in_a_collective_waits_for_its_peers(cuda, monkeypatch):
    def collective(nccl):
        cuda.stuck = threading.Event()

    def work(world):
        all_reduce(group_of(world))
        with world.stopwatch.waiting_on("device"):
            during = world.stopwatch.position().waits_for_peers
            cuda.stuck.set()
            return during, world.stopwatch.position().waits_for_peers

    install_nccl(monkeypatch, collective)
    assert on_threads(2, work) == [(True, False)] * 2


def _on_real_gpus(rank, path):
    """The second rank is late for one collective, and never comes to the next."""
    torch.cuda.set_device(rank)
    world = World(rank, 2, dist.FileStore(path, 2), timeout_seconds=60, gpus=GPUS)
    group, ones = ProcessGroup(world, "step"), torch.ones(1, device="cuda")
    group.all_reduce(ones).item()
    before = world.stopwatch.read()["exchange"]
    time.sleep(rank)
    group.all_reduce(ones)
    with world.stopwatch.waiting_on("device"):
        torch.cuda.synchronize()
    waited = world.stopwatch.read()["exchange"] - before
    if rank == 0:
        group.all_reduce(ones)
        threading.Timer(1, world.abort).start()
        torch.cuda.synchronize()
        with pytest.raises(TransientError):
            group.all_reduce(ones)
        world.store.set("freed", "")
    world.store.wait(["freed"])
    world.close()
    return waited


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_wait_in_nccl_is_timed_and_another_thread_ends_it(tmp_path):
    with ProcessPoolExecutor(2, get_context("spawn")) as pool:
        assert slowest_rank([{"exchange": x} for x in pool.map(_on_real_gpus, (0, 1), [f"{tmp_path}/store"] * 2)]) == 1
