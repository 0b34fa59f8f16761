"""CUDA and NCCL as far as Embank's own logic meets them, on a machine that has neither."""

import threading
from contextlib import contextmanager

import torch
import torch.distributed as dist


class OnGpu(torch.Tensor):
    """A CPU tensor that a process group gives to NCCL."""

    is_cuda = True


class Cuda(threading.local):
    """Each thread has a current GPU, at first 0, and its own stream, which is at the time `now` in seconds.

    While the stream is `stuck`, it reaches no new event. `used` has the GPU that was current at each call.
    """

    def __init__(self, used):
        self.current, self.now, self.stuck, self.used = 0, 0.0, None, used

    @contextmanager
    def device(self, device):
        before, self.current = self.current, device.index
        yield
        self.current = before

    def use(self, *arguments):
        self.used.append(self.current)

    @contextmanager
    def stream(self, stream):
        yield
        self.use()  # Torch goes back to the stream, and so to the GPU, that was current.


def install_cuda(monkeypatch):
    cuda = Cuda([])

    class Event:
        def __init__(self, **options):
            pass

        def record(self, stream=None):
            cuda.use()
            self.time, self.behind = cuda.now, cuda.stuck

        def query(self):
            return self.behind is None or self.behind.is_set()

        def elapsed_time(self, later):
            return 1000 * (later.time - self.time)

    for name, part in {"Event": Event, "device": cuda.device, "stream": cuda.stream}.items():
        monkeypatch.setattr(torch.cuda, name, part)
    monkeypatch.setattr(torch.cuda, "default_stream", lambda device: None)
    return cuda


def install_nccl(monkeypatch, collective):
    """An all-reduce calls `collective` with the group, and returns at once. `group.aborted` is an event."""

    class Nccl:
        def __init__(self, store, rank, size, timeout):
            self.rank, self.aborted = rank, threading.Event()

        def allreduce(self, tensors):
            collective(self)
            return self

        def wait(self):
            pass

        def abort(self):
            self.aborted.set()

    monkeypatch.setattr(dist, "ProcessGroupNCCL", Nccl, raising=False)
