"""Finds the distinct rows that a step uses."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ..data.batch import Jagged, offsets_of
from ..kernels.hashing import GOLDEN, U64
from ..kernels.jit import kernel
from ..kernels.parallel import new_counter, parallel_for, part_of, take_next

_NUMBERS_PER_ID = 32  # What deduplicating one costs.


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
        """Deduplicate the ids of some bags. Features that share a table share its rows.

        Threads take a table at a time, so the result does not depend on their number.
        """
        count, work = len(bags.values), _NUMBERS_PER_ID * len(bags.values)
        lengths = np.ascontiguousarray(bags.lengths, np.int32)
        layout = _lay_out(lengths, table_of_feature, np.argsort(table_of_feature, kind="stable"))
        found, numbers, counts = np.empty(count, np.int64), np.empty(count, np.int32), np.zeros_like(layout.by_size)
        parallel_for(_deduplicate, work, bags.offsets, bags.values, layout, new_counter(), found, numbers, counts)
        first_rows = offsets_of(counts)
        rows = Distinct(
            np.empty(first_rows[-1], np.int32), np.empty(first_rows[-1], np.int64), np.empty(count, np.int64)
        )
        outputs = rows.tables, rows.ids, rows.row_of_id
        parallel_for(_join, work // 2, lengths, bags.offsets, layout, found, numbers, first_rows, *outputs)
        return rows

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


class _ByTable(NamedTuple):
    """Where the ids would lie if they were sorted by table, then by feature. A group is one table's features."""

    features: np.ndarray
    """Group after group."""
    edges: np.ndarray
    """Group `g` is `features[edges[g]:edges[g + 1]]`."""
    tables: np.ndarray
    """Each group's."""
    starts: np.ndarray
    """Where each feature's ids begin."""
    by_size: np.ndarray
    """The groups, from the one with most ids down."""


def _lay_out(lengths: np.ndarray, table_of_feature: np.ndarray, features: np.ndarray) -> _ByTable:
    tables, places = table_of_feature[features], offsets_of(_ids_by_feature(lengths, len(lengths))[features])
    edges = np.append(np.flatnonzero(np.diff(tables, prepend=-1)), len(tables))
    starts = np.empty(len(features), np.int64)
    starts[features] = places[:-1]
    return _ByTable(features, edges, tables[edges[:-1]].astype(np.int32), starts, np.argsort(-np.diff(places[edges])))


@kernel
def _ids_by_feature(lengths: np.ndarray, samples: int) -> np.ndarray:
    """Return how many ids each feature has in the first `samples` samples."""
    totals = np.zeros(lengths.shape[1], np.int64)
    for sample in range(samples):
        for feature in range(lengths.shape[1]):
            totals[feature] += lengths[sample, feature]
    return totals


@kernel
def _deduplicate(
    part: int,
    parts: int,
    offsets: np.ndarray,
    values: np.ndarray,
    layout: _ByTable,
    next_group: np.ndarray,
    found: np.ndarray,
    numbers: np.ndarray,
    counts: np.ndarray,
) -> None:
    """Deduplicate one group after another, until no thread has left any.

    In the group's range, `found` gets its distinct ids, and `numbers` each id's place among them. `counts` gets how
    many they are. The hash table grows with one table's distinct rows, so as to stay in the processor's cache.
    """
    for _ in range(len(layout.by_size)):
        turn = take_next(next_group)
        if turn >= len(layout.by_size):
            break
        group = layout.by_size[turn]
        features = layout.features[layout.edges[group] : layout.edges[group + 1]]
        own, places = found[layout.starts[features[0]] :], numbers[layout.starts[features[0]] :]
        known, rows, bits, seen = np.zeros((1, 2), np.int64), 0, 0, U64(0)
        for feature in features:
            for bag in range(feature, len(offsets) - 1, len(layout.features)):
                start, stop = offsets[bag], offsets[bag + 1]
                if 3 * (rows + stop - start) >= 1 << bits:
                    bits = max(bits + 2, int(np.log2(3 * (rows + stop - start) + 1)) + 1, 8)
                    known = np.zeros((1 << bits, 2), np.int64)
                    for row in range(rows):
                        at = _entry(known, U64(64 - bits), own[row])
                        known[at, 0], known[at, 1] = own[row], row + 1
                for i in range(U64(start), U64(stop)):
                    at = _entry(known, U64(64 - bits), values[i])
                    if known[at, 1] == 0:
                        known[at, 0], known[at, 1], own[rows] = values[i], rows + 1, values[i]
                        rows += 1
                    places[seen] = known[at, 1] - 1
                    seen += U64(1)
        counts[group] = rows


@kernel
def _join(
    part: int,
    parts: int,
    lengths: np.ndarray,
    offsets: np.ndarray,
    layout: _ByTable,
    found: np.ndarray,
    numbers: np.ndarray,
    first_rows: np.ndarray,
    tables: np.ndarray,
    ids: np.ndarray,
    row_of_id: np.ndarray,
) -> None:
    """Lay a part of each group's distinct ids end to end, and number the ids of a part of the samples by that."""
    first_row_of = np.empty(lengths.shape[1], np.int64)
    for group in range(len(layout.tables)):
        source = layout.starts[layout.features[layout.edges[group]]]
        for row in range(*part_of(first_rows[group + 1] - first_rows[group], part, parts)):
            place = U64(first_rows[group] + row)
            tables[place], ids[place] = layout.tables[group], found[U64(source + row)]
        for at in range(layout.edges[group], layout.edges[group + 1]):
            first_row_of[layout.features[at]] = first_rows[group]
    start, stop = part_of(len(lengths), part, parts)
    cursors, target = _ids_by_feature(lengths, start), offsets[start * lengths.shape[1]]
    for sample in range(start, stop):
        for feature in range(lengths.shape[1]):
            source, length = layout.starts[feature] + cursors[feature], lengths[sample, feature]
            for i in range(length):
                row_of_id[U64(target + i)] = numbers[U64(source + i)] + first_row_of[feature]
            cursors[feature], target = cursors[feature] + length, target + length
