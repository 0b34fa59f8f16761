"""Row groups: the stretches of a file that can be read on their own, less the rows that are left out."""

from dataclasses import dataclass

import numpy as np

from app.data.conversion import Copy
from app.hashing import GOLDEN, U64, mix
from app.jit import kernel


@dataclass(frozen=True)
class Holdout:
    """Whether a sample is held out depends on its number among all samples, not on how files divide them."""

    seed: int
    fraction: float
    first_sample: int
    held: bool
    """Which side the group reads."""


@dataclass(frozen=True)
class RowGroup:
    path: str
    number: int
    first_row: int
    rows: int
    """That are read."""
    left_out: int = 0
    bad: tuple[int, ...] = ()
    """Positions in the group, ascending."""
    holdout: Holdout | None = None
    copy: Copy | None = None
    """Where it is read from, if the file is not Parquet."""

    @property
    def stored_rows(self) -> int:
        return self.rows + self.left_out

    def reads(self, start: int, stop: int) -> np.ndarray:
        """Whether each of these positions is read."""
        before, through = np.searchsorted(self.bad, [start, stop])
        kept = np.ones(stop - start, bool)
        kept[np.array(self.bad[before:through], np.int64) - start] = False
        if side := self.holdout:
            draws = _draws(U64(side.seed), side.first_sample + start - before, int(kept.sum()))
            kept[kept] = (draws < side.fraction) == side.held
        return kept


@kernel
def _draws(seed: np.uint64, first: int, count: int) -> np.ndarray:
    draws = np.empty(count)
    for i in range(count):
        draws[i] = (mix(seed + U64(first + i) * GOLDEN) >> U64(11)) / 2.0**53
    return draws
