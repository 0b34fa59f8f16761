"""Finds the distinct rows that a step uses."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ..data.batch import Jagged
from ..kernels.hashing import GOLDEN, U64
from ..kernels.jit import kernel


@dataclass(frozen=True)
class Distinct:
    """The distinct rows that some ids refer to, table after table, with the inverse index `row_of_id`."""

    tables: np.ndarray  # int32 [rows]
    ids: np.ndarray  # int64 [rows]
    row_of_id: np.ndarray  # int64 [ids]

    def __len__(self) -> int:
        return len(self.ids)

    @staticmethod
    def of(bags: Jagged, table_of_feature: np.ndarray) -> "Distinct":
        """Deduplicate the ids of some bags. Features that share a table share its rows."""
        count = len(bags.values)
        tables, ids, row_of_id = (np.empty(count, np.int32), np.empty(count, np.int64), np.empty(count, np.int64))
        order = np.argsort(table_of_feature, kind="stable")
        rows = _deduplicate(bags.offsets, bags.values, table_of_feature, order, tables, ids, row_of_id)
        return Distinct(tables[:rows].copy(), ids[:rows].copy(), row_of_id)

    @staticmethod
    def union(tables: Sequence[np.ndarray], ids: Sequence[np.ndarray]) -> "Distinct":
        """Merge several lists of rows. `row_of_id` then gives the place of each of their rows, end to end."""
        every = np.concatenate(tables)
        starts = np.flatnonzero(np.diff(every, prepend=-1))
        runs = np.diff(starts, append=len(every)).astype(np.int32)
        return Distinct.of(Jagged(runs[None], np.concatenate(ids), None), every[starts])

    def among(self, tables: Sequence[np.ndarray], ids: Sequence[np.ndarray], own: int) -> "Distinct":
        """Return the union of several ranks' rows, with `row_of_id` mapping this rank's ids into the union.

        `tables` and `ids` have an array for each rank, and this rank's are at index `own`.
        """
        union = Distinct.union(tables, ids)
        return Distinct(union.tables, union.ids, union.row_of_id[sum(map(len, ids[:own])) + self.row_of_id])


@dataclass(frozen=True)
class RoutedBags:
    """A step's bags for one bank on one shard, and the rows that the step uses there."""

    ids: Jagged
    rows: Distinct


@kernel
def _entry(known: np.ndarray, shift: np.uint64, row_id: int) -> np.uint64:
    """Return the position of the id's entry in the hash table `known`, or of the free entry where it would go.

    An entry is an id, then its row's number plus one.
    """
    at, mask = (U64(row_id) ^ U64(row_id) >> U64(32)) * GOLDEN >> shift, ~U64(0) >> shift
    while known[at, 1] != 0 and known[at, 0] != row_id:
        at = (at + U64(1)) & mask
    return at


@kernel
def _deduplicate(
    offsets: np.ndarray,
    values: np.ndarray,
    table_of_feature: np.ndarray,
    order: np.ndarray,
    tables: np.ndarray,
    ids: np.ndarray,
    row_of_id: np.ndarray,
) -> int:
    """Fill in `tables`, `ids` and `row_of_id`, and return the number of distinct rows.

    It works on one table at a time, in a hash table that grows with that table's distinct rows, so as to stay in the
    processor's cache.
    """
    known, table, first, rows, bits = np.zeros((1, 2), np.int64), -1, 0, 0, 0
    for feature in order:
        if table_of_feature[feature] != table:
            table, first, bits = table_of_feature[feature], rows, 0
        for bag in range(feature, len(offsets) - 1, len(order)):
            start, stop = offsets[bag], offsets[bag + 1]
            if 3 * (rows - first + stop - start) >= 1 << bits:
                bits = max(bits + 2, int(np.log2(3 * (rows - first + stop - start) + 1)) + 1, 8)
                known = np.zeros((1 << bits, 2), np.int64)
                for row in range(first, rows):
                    at = _entry(known, U64(64 - bits), ids[row])
                    known[at, 0], known[at, 1] = ids[row], row + 1
            for i in range(U64(start), U64(stop)):
                at = _entry(known, U64(64 - bits), values[i])
                if known[at, 1] == 0:
                    known[at, 0], known[at, 1], tables[rows], ids[rows] = values[i], rows + 1, table, values[i]
                    rows += 1
                row_of_id[i] = known[at, 1] - 1
    return rows
