"""How wide a row is, and how it lies in a record on SSD."""

from dataclasses import dataclass

import numpy as np

UNTRAINED = -1
"""The step of a row that bulk init or prefetch merely made."""
PRETRAINED = 0
"""The step of a row that `init_from` loaded. Training steps count from 1."""

CHECKSUM_BYTES = 4


@dataclass(frozen=True)
class RowLayout:
    dim: int
    state: int
    """Numbers of optimizer state per row."""
    offloaded: bool
    """Whether the state follows the weights in the stored row."""

    @property
    def width(self) -> int:
        """Numbers in a row. The store and the cache's capacity both go by it."""
        return self.dim + (self.state if self.offloaded else 0)

    @property
    def row_bytes(self) -> int:
        return 4 * self.width

    @property
    def record(self) -> np.dtype:
        """The checksum is the low half of the XXH64 of everything after it."""
        header = [("checksum", "<u4"), ("table", "<i4"), ("id", "<i8"), ("step", "<i4")]
        return np.dtype([*header, ("values", "<f4", (self.width,))])
