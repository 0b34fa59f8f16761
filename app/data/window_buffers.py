"""Memory for decoded windows, used again and again, since fresh pages cost as much as decoding into them."""

from collections import deque
from collections.abc import Iterable

import numpy as np

from ..system.memory import lazy_zeros
from .batch import Batch


class WindowBuffers:
    """Two sets of buffers that hold decoded windows in turn, so each window is overwritten by the next but one."""

    def __init__(self) -> None:
        self._turns: deque[list[np.ndarray]] = deque([[], []])

    def concat(self, empty: Batch, parts: Iterable[Batch]) -> Batch:
        """Concatenate batches into the older set of buffers. `empty` is a batch of no samples with their columns."""
        self._turns.rotate()
        buffers = self._turns[0] = self._turns[0] or [array.reshape(-1) for array in empty.arrays()]
        used = [0] * len(buffers)
        for part in parts:
            for i, array in enumerate(part.arrays()):
                if used[i] + array.size > len(buffers[i]):
                    smaller, buffers[i] = buffers[i], lazy_zeros((8 * (used[i] + array.size),), array.dtype)
                    buffers[i][: used[i]] = smaller[: used[i]]
                buffers[i][used[i] : used[i] + array.size] = array.reshape(-1)
                used[i] += array.size
        return empty.from_arrays([buffer[:size] for buffer, size in zip(buffers, used, strict=True)])
