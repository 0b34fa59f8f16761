"""Leaves rows out of row groups: those that are bad, or on the other side of a held-out fraction."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from ...kernels.hashing import derive_seed
from ..decoding.decoder import Decoder
from ..formats.source import too_many_bad_rows
from ..records import BadRowError, Records
from .files import Files, GroupReader
from .groups import Holdout, RowGroup

_COUNTED_ROWS = 2**20


class BadRows:
    """Finds and counts the bad rows in all of a run's files, and raises InputError once there are more than `most`."""

    def __init__(self, most: int) -> None:
        self.count, self.example, self._most = 0, "", most

    def drop(self, files: Files, decoder: Decoder) -> list[RowGroup]:
        """Return the files' row groups without their bad rows.

        If any rows may be skipped, this decodes every row, since the steps depend on how many are left.
        """
        for copy in files.copies.values():
            self._add(copy.last_fault, copy.bad_rows)
        if not self._most:
            return files.groups
        reader, groups = GroupReader(decoder.columns), []
        for group in files.groups:
            bad, at = list[int](), 0
            for records in reader.pieces(group):
                bad += sorted(at + position for position in self._find(records, decoder))
                at += len(records)
            groups.append(group.without(np.flatnonzero(group.reads(0, group.stored_rows))[bad]) if bad else group)
        return [group for group in groups if group.rows]

    def report(self) -> None:
        """Log a warning with the count and an example, if any rows were skipped."""
        if self.count:
            logging.getLogger(__name__).warning("Skipping %s bad row(s), such as %s", f"{self.count:,}", self.example)

    def _find(self, records: Records, decoder: Decoder) -> Iterator[int]:
        """Yield the position of each bad row among the records, not necessarily in order, and count it."""
        unchecked = [(0, len(records))]
        while unchecked:
            start, stop = unchecked.pop()
            try:
                decoder.decode(records.slice(start, stop))
            except BadRowError as error:
                self._add(str(error), 1)
                at = start + error.index
                yield at
                unchecked += [(first, last) for first, last in ((at + 1, stop), (start, at)) if first < last]

    def _add(self, fault: str, rows: int) -> None:
        self.count += rows
        self.example = self.example or fault
        if self.count > self._most:
            raise too_many_bad_rows(fault, self.count, self._most)


def hold_out(groups: Sequence[RowGroup], fraction: float, seed: int) -> tuple[list[RowGroup], list[RowGroup]]:
    """Split the rows, by a seed, into those to train on and a `fraction` to evaluate on. Return both as row groups."""
    train, evaluation = [], []
    first = 0
    for group in groups:
        held = Holdout(derive_seed(seed, "holdout"), fraction, first, held=True)
        starts = range(0, group.rows, _COUNTED_ROWS)
        count = sum(int(held.reads(start, min(_COUNTED_ROWS, group.rows - start)).sum()) for start in starts)
        evaluation.append(_side_of(group, held, count))
        train.append(_side_of(group, replace(held, held=False), group.rows - count))
        first += group.rows
    return [group for group in train if group.rows], [group for group in evaluation if group.rows]


def _side_of(group: RowGroup, side: Holdout, rows: int) -> RowGroup:
    return replace(group, holdout=side, rows=rows, left_out=group.stored_rows - rows)
