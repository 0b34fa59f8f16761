"""Queues of work on a device, and the marks by which one waits for another. On the CPU, work is done at once."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor


class Event(Protocol):
    """A point in a stream, as a CUDA event is."""

    def query(self) -> bool:
        """Whether the stream has reached it."""

    def synchronize(self) -> None:
        """Blocks this thread until then."""


class _Reached:
    def query(self) -> bool:
        return True

    def synchronize(self) -> None:
        pass


class Stream:
    def run(self, work: Callable[[], object]) -> None:
        work()

    def record_event(self) -> Event:
        return _Reached()

    def wait_event(self, mark: Event) -> None:
        """Later work here starts after the mark. It does not block the thread."""

    def upload(self, array: np.ndarray) -> Tensor:
        """Valid for later work here, and for that of a stream which waits for a later mark."""
        return torch.from_numpy(array)

    def download(self, make: Callable[[], Tensor], like: np.ndarray) -> np.ndarray:
        """What `make` gives when its turn comes. Valid once a later mark is reached."""
        return make().numpy()


class StagedStream(Stream):
    """Copies go through buffers on the host, and finish some time after they are asked for."""

    def empty(self, like: np.ndarray, on_device: bool) -> Tensor:
        raise NotImplementedError

    def upload(self, array: np.ndarray) -> Tensor:
        staged, target = self.empty(array, on_device=False), self.empty(array, on_device=True)
        staged.numpy()[...] = array
        self.run(lambda: target.copy_(staged, non_blocking=True))
        return target

    def download(self, make: Callable[[], Tensor], like: np.ndarray) -> np.ndarray:
        staged = self.empty(like, on_device=False)
        self.run(lambda: staged.copy_(make(), non_blocking=True))
        return staged.numpy()


class CudaStream(StagedStream):
    """Torch's allocators guard buffers with events: a pinned one until its copy ends, and one on the device until
    this stream and the compute stream are done with it."""

    def __init__(self, stream: torch.cuda.Stream) -> None:
        self._stream, self._compute = stream, torch.cuda.default_stream(stream.device)

    def run(self, work: Callable[[], object]) -> None:
        with torch.cuda.stream(self._stream):
            work()

    def record_event(self) -> Event:
        event = torch.cuda.Event(blocking=True)  # A thread that waits for it sleeps instead of spinning.
        event.record(self._stream)
        return event

    def wait_event(self, mark: Any) -> None:
        self._stream.wait_event(mark)

    def empty(self, like: np.ndarray, on_device: bool) -> Tensor:
        dtype = getattr(torch, like.dtype.name)
        with torch.cuda.stream(self._stream):
            if not on_device:
                return torch.empty(like.shape, dtype=dtype, pin_memory=True)
            tensor = torch.empty(like.shape, dtype=dtype, device=self._stream.device)
        if tensor.numel():
            tensor.record_stream(self._compute)
        return tensor


@dataclass(frozen=True)
class Streams:
    compute: Stream
    batches: Stream
    ids: Stream
    rows: Stream

    @staticmethod
    def on(device: torch.device) -> "Streams":
        if device.type != "cuda":
            return Streams(*[Stream()] * 4)
        own = (torch.cuda.Stream(device, priority=-1) for _ in range(3))
        return Streams(*map(CudaStream, (torch.cuda.default_stream(device), *own)))
