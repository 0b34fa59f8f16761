"""Memory for decoded windows, used again and again, since fresh pages cost as much as decoding into them."""

import threading

from ..system.memory import lazy_zeros
from .batch import Batch


class WindowBuffer:
    """Holds one window's samples at a time, in the order in which threads add them."""

    def __init__(self, empty: Batch) -> None:
        """`empty` is a batch of no samples, with the columns of those to come."""
        self._empty, self._lock = empty, threading.Lock()
        self._buffers = [array.reshape(-1) for array in empty.arrays()]
        self.clear()

    def clear(self) -> None:
        """Begin another window, which overwrites the last."""
        self._used, self._samples = [0] * len(self._buffers), 0

    def add(self, part: Batch) -> range:
        """Append samples, and return their rows in `batch()`. Any thread may call it."""
        with self._lock:
            for i, (array, used) in enumerate(zip(part.arrays(), self._used, strict=True)):
                if used + array.size > len(self._buffers[i]):
                    smaller, self._buffers[i] = self._buffers[i], lazy_zeros((8 * (used + array.size),), array.dtype)
                    self._buffers[i][:used] = smaller[:used]
                self._buffers[i][used : used + array.size] = array.reshape(-1)
                self._used[i] += array.size
            self._samples += len(part)
            return range(self._samples - len(part), self._samples)

    def batch(self) -> Batch:
        return self._empty.from_arrays([buffer[:size] for buffer, size in zip(self._buffers, self._used, strict=True)])
