"""Finds the distinct rows that a step uses."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from app.data.batch import Jagged
from app.hashing import U64, hash_key
from app.jit import kernel


@dataclass(frozen=True)
class Distinct:
    """Rows in the order that they first appear."""

    tables: np.ndarray  # int32 [rows]
    ids: np.ndarray  # int64 [rows]
    row_of_id: np.ndarray  # int64 [ids]

    def __len__(self) -> int:
        return len(self.ids)

    @staticmethod
    def of(bags: Jagged, table_of_feature: np.ndarray) -> "Distinct":
        count = len(bags.values)
        tables, ids, row_of_id = (np.empty(count, np.int32), np.empty(count, np.int64), np.empty(count, np.int64))
        rows = _deduplicate(bags.lengths, bags.values, table_of_feature, tables, ids, row_of_id)
        return Distinct(tables[:rows].copy(), ids[:rows].copy(), row_of_id)

    def among(self, tables: Sequence[np.ndarray], ids: Sequence[np.ndarray], own: int) -> "Distinct":
        """The same ids as rows of the union of several ranks' rows, of which these are number `own`."""
        every = np.concatenate(ids)
        union = Distinct.of(Jagged(np.ones((1, len(every)), np.int32), every, None), np.concatenate(tables))
        return Distinct(union.tables, union.ids, union.row_of_id[sum(map(len, ids[:own])) + self.row_of_id])


@dataclass(frozen=True)
class Bags:
    """A step's bags for one bank on one shard, and the rows that the step uses there."""

    ids: Jagged
    rows: Distinct


@kernel
def _probe(known: np.ndarray, tables: np.ndarray, ids: np.ndarray, table: int, row_id: int) -> np.uint64:
    mask = U64(len(known) - 1)
    at = (hash_key(table, row_id) >> U64(24)) & mask
    while known[at] >= 0 and (ids[known[at]] != row_id or tables[known[at]] != table):
        at = (at + U64(1)) & mask
    return at


@kernel
def _deduplicate(
    lengths: np.ndarray,
    values: np.ndarray,
    table_of_feature: np.ndarray,
    tables: np.ndarray,
    ids: np.ndarray,
    row_of_id: np.ndarray,
) -> int:
    # The hash table grows with the distinct rows, not with the ids, to stay in the processor's cache.
    known = np.full(4096, -1, np.int32)
    rows = start = 0
    for sample in range(lengths.shape[0]):
        for feature in range(lengths.shape[1]):
            table, stop = np.int64(table_of_feature[feature]), start + lengths[sample, feature]
            while 3 * (rows + stop - start) > len(known):
                known = np.full(4 * len(known), -1, np.int32)
                for row in range(rows):
                    known[_probe(known, tables, ids, np.int64(tables[row]), ids[row])] = row
            for i in range(start, stop):
                at = _probe(known, tables, ids, table, values[i])
                if known[at] < 0:
                    known[at], tables[rows], ids[rows] = rows, table, values[i]
                    rows += 1
                row_of_id[i] = known[at]
            start = stop
    return rows
