"""Row groups: the stretches of a file that can be read on their own, less the rows that are left out."""

import math
from array import array
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from ...kernels.hashing import U64, draws
from ..listing.fingerprints import FileSignature
from .conversion import ConvertedFile


@dataclass(frozen=True)
class Holdout:
    """Selects one side of a seeded split into training and held-out samples, within one row group.

    Whether a sample is held out depends on its number among all samples, not on how files divide them.
    """

    seed: int
    fraction: float
    first_sample: int
    held: bool
    """Whether the group reads the held-out samples, not the others."""

    def reads(self, start: int, count: int) -> np.ndarray:
        """Return a mask of which of `count` samples, from the group's sample `start` on, are on this side.

        A sample is held out if the top 53 bits of its draw, as a fraction, are below `fraction`.
        """
        limit = math.ceil(self.fraction * 2**53) << 11
        return (draws(U64(self.seed), self.first_sample + start, count) < limit) == self.held


@dataclass(frozen=True)
class RowGroup:
    """A stretch of a file's rows that can be read on its own, and which of those rows to read."""

    path: str
    number: int
    first_row: int
    rows: int
    """How many rows are read, not counting those that are `left_out`."""
    left_out: int = 0
    dropped: Sequence[int] = ()
    """The positions in the group of bad and deleted rows, ascending."""
    holdout: Holdout | None = None
    copy: ConvertedFile | None = None
    """The converted copy that the group is read from, if the file is not Parquet."""
    signature: FileSignature | None = None
    """What the file must still be, if it is read in place."""

    @property
    def stored_rows(self) -> int:
        return self.rows + self.left_out

    def without(self, positions: np.ndarray) -> "RowGroup":
        """Return the group with the rows at these positions dropped too. Call it before any holdout is set."""
        if not len(positions):
            return self
        # NumPy searches an `array` in place, where it would copy a tuple for each piece that is read.
        dropped = array("q", np.union1d(np.array(self.dropped, np.int64), positions).tobytes())
        return replace(self, rows=self.stored_rows - len(dropped), left_out=len(dropped), dropped=dropped)

    def reads(self, start: int, stop: int) -> np.ndarray:
        """Return a mask of which stored rows, from position `start` up to `stop`, are read."""
        before, through = np.searchsorted(self.dropped, [start, stop])
        kept = np.ones(stop - start, bool)
        kept[np.array(self.dropped[before:through], np.int64) - start] = False
        if self.holdout:
            kept[kept] = self.holdout.reads(start - before, int(kept.sum()))
        return kept
