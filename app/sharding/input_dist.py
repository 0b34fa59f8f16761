"""The input dist: sends each id of a step to the shard that owns its row."""

import functools
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from ..data.batch import Jagged, offsets_of
from ..data.order import MicroBatchLayout
from ..distributed.process_group import ProcessGroup
from ..embedding.banks import Bank
from ..embedding.device_distinct import Deduplicator
from ..embedding.distinct import Distinct, RoutedBags
from ..kernels.hashing import partition_of
from ..kernels.jit import kernel
from .plan import ShardingPlan
from .row_exchange import RowRequests, by_owner
from .wire import TableTraffic


class InputDist:
    """Routes one rank's ids.

    They are first split by destination, which is one bank on one shard, numbered `shard * banks + bank`. Only the bags
    of a bank that exchanges pooled vectors leave the rank. Of the others, the distinct rows are sent.

    Args:
        deduplicators: One for each bank.
    """

    def __init__(self, plan: ShardingPlan, rank: int, deduplicators: Sequence[Deduplicator]) -> None:
        self._deduplicators = deduplicators
        self._plan, self._rank, self._trainers = plan, rank, plan.topology.trainers
        features, self._banks = plan.config.features, _pooled_on(plan, rank, rank)
        self._tables = [bank.tables for bank in self._banks]
        self._counted = [any(x.table.admit_after > 1 for x in bank.features) for bank in plan.banks]
        self._table_of = np.array([feature.table_number for feature in features])
        self._owners, self._pooler = plan.owners(rank), plan.owners(rank)
        for bank in (bank for bank in plan.banks if bank.exchange == "rows"):
            self._pooler[bank.tables] = rank
        self._bank_of = np.zeros(len(features), np.int64)
        self._column_on = np.zeros((len(features), plan.ranks), np.int64)
        widths = []
        for shard in range(plan.ranks):
            for number, bank in enumerate(_pooled_on(plan, shard, rank)):
                self._bank_of[bank.columns], self._column_on[bank.columns, shard] = number, range(len(bank.features))
                widths.append(len(bank.features))
        self._widths = np.array(widths)
        tables = zip(plan.config.tables.values(), plan.places, strict=True)
        self._traffic = [TableTraffic(plan.config, table, place, rank) for table, place in tables]

    def route(
        self, ids: Jagged, layout: MicroBatchLayout, process_group: ProcessGroup
    ) -> tuple[list[RoutedBags | RowRequests], np.ndarray]:
        """Exchange this rank's ids. Return what each bank is to look up, and each table's bytes in the whole step.

        A bank that exchanges pooled vectors gets its shard's part of all ranks' samples, in step order. Any other keeps
        this rank's bags. The ranks of a replicated one swap their distinct rows, since each updates them all.
        """
        banks, rank = len(self._banks), self._rank
        parts = [ids] if len(self._widths) == 1 else self._split(ids)
        own = parts[rank * banks : (rank + 1) * banks]
        kept = {
            i: self._distinct_by_owner(own[i], i) for i, bank in enumerate(self._banks) if bank.exchange != "pooled"
        }
        messages = [
            self._requests(i, *kept[i]) if i in kept else [part.arrays() for part in parts[i::banks]]
            for i in range(banks)
        ]
        outgoing = [[array for message in same for array in message] for same in zip(*messages, strict=True)]
        received, result = list(map(iter, process_group.all_to_all_arrays(outgoing))), list[RoutedBags | RowRequests]()
        for i, bank in enumerate(self._banks):
            arrays = [list(itertools.islice(inbox, len(messages[i][rank]))) for inbox in received]
            if bank.exchange == "pooled":
                bags = _in_step_order(arrays, len(self._tables[i]), layout)
                result.append(RoutedBags(bags, self._deduplicators[i].of(bags, self._tables[i])))
                continue
            (rows, asked_of), (tables, row_ids, *uses) = kept[i], zip(*arrays, strict=True)
            if bank.replicated:
                result.append(RoutedBags(own[i], rows.among(tables, row_ids, rank)))
            else:
                served = self._deduplicators[i].union(tables, row_ids)
                counts = np.concatenate(uses[0]) if uses else None
                result.append(RowRequests(RoutedBags(own[i], rows), asked_of, served, list(map(len, tables)), counts))
        return result, self._sent_bytes(ids, own, kept, result)

    def _distinct_by_owner(self, bags: Jagged, bank: int) -> tuple[Distinct, list[int]]:
        rows = self._deduplicators[bank].of(bags, self._tables[bank])
        return (rows, []) if self._banks[bank].replicated else by_owner(rows, self._owners, self._plan.ranks)

    def _requests(self, bank: int, rows: Distinct, counts: list[int]) -> list[list[np.ndarray]]:
        """Return what each rank is told of this rank's distinct rows: all if it has a copy, else those that it owns."""
        arrays = [rows.tables, rows.ids]
        if self._banks[bank].replicated:
            return [[x if shard in self._trainers else x[:0] for x in arrays] for shard in range(self._plan.ranks)]
        if self._counted[bank]:
            arrays.append(np.bincount(rows.row_of_id, minlength=len(rows)).astype(np.int32))
        return [[x[start:stop] for x in arrays] for start, stop in itertools.pairwise(offsets_of(np.array(counts)))]

    def _sent_bytes(
        self,
        ids: Jagged,
        own: Sequence[Jagged],
        kept: Mapping[int, tuple[Distinct, list[int]]],
        routed: Sequence[RoutedBags | RowRequests],
    ) -> np.ndarray:
        """Return the bytes that this rank's samples put on the wire in the step, in both directions: [tables]."""
        sent = np.zeros(len(self._traffic), np.int64)
        if self._plan.ranks == 1 or self._rank not in self._trainers:
            return sent
        tally = functools.partial(np.bincount, minlength=len(sent))
        all_ids = tally(self._table_of, ids.lengths.sum(axis=0))
        for i, (bank, bags) in enumerate(zip(self._plan.banks, routed, strict=True)):
            tables = np.unique(bank.tables).tolist()
            if isinstance(bags, RowRequests):
                rows, home = kept[i][0].tables, sum(bags.asked_of[: self._rank])
                remote = tally(rows) - tally(rows[home : home + bags.asked_of[self._rank]])
                sent[tables] = [self._traffic[t].rows(remote[t], self._counted[i]) for t in tables]
            elif bank.replicated:
                mine, every = tally(kept[i][0].tables), tally(bags.rows.tables)
                sent[tables] = [self._traffic[t].replicated(mine[t], every[t]) for t in tables]
            else:
                remote = all_ids - tally(self._tables[i], own[i].lengths.sum(axis=0))
                sent[tables] = [self._traffic[t].pooled(len(ids), remote[t], ids.weights is not None) for t in tables]
        return sent

    def _split(self, ids: Jagged) -> list[Jagged]:
        """Return the ids for each destination. Every part keeps all samples, with empty bags where need be."""
        bag_starts = offsets_of(self._widths * len(ids))
        lengths, counts = np.zeros(bag_starts[-1], np.int32), np.zeros(len(self._widths), np.int64)
        tables = self._table_of, self._pooler, self._bank_of, self._column_on, self._widths
        destinations = _address(ids.lengths, ids.values, *tables, bag_starts, lengths, counts)
        id_starts = offsets_of(counts)
        values = _scatter(ids.values, destinations, id_starts.copy())
        weights = None if ids.weights is None else _scatter(ids.weights, destinations, id_starts.copy())
        parts = []
        for i, width in enumerate(self._widths):
            part_lengths = lengths[bag_starts[i] : bag_starts[i + 1]].reshape(len(ids), width)
            own = slice(id_starts[i], id_starts[i + 1])
            parts.append(Jagged(part_lengths, values[own], None if weights is None else weights[own]))
        return parts


def _pooled_on(plan: ShardingPlan, shard: int, asker: int) -> list[Bank]:
    """Return every bank, cut down to the features whose bags `shard` pools for the rank `asker`."""
    banks = []
    for whole, held in zip(plan.banks, plan.banks_on(shard), strict=True):
        if whole.exchange != "pooled" and shard != asker:
            banks.append(replace(whole, features=[]))
        else:
            banks.append(whole if whole.exchange == "rows" else held)
    return banks


def _in_step_order(arrays: Sequence[Sequence[np.ndarray]], features: int, layout: MicroBatchLayout) -> Jagged:
    """Join the ids that each rank sent, ordered by micro-batch and then by rank."""
    local_batches = [
        Jagged.from_arrays(part, size, features) for part, size in zip(arrays, layout.sizes.sum(axis=0), strict=True)
    ]
    if len(local_batches) == 1 or layout.num_micro_batches == 1:
        return Jagged.concat(local_batches)
    order = itertools.product(range(layout.num_micro_batches), enumerate(local_batches))
    return Jagged.concat(
        [own.slice(*layout.range_in_local_batch(micro_batch, rank)) for micro_batch, (rank, own) in order]
    )


@kernel
def _address(
    lengths: np.ndarray,
    values: np.ndarray,
    table_of: np.ndarray,
    owners: np.ndarray,
    bank_of: np.ndarray,
    column_on: np.ndarray,
    widths: np.ndarray,
    bag_starts: np.ndarray,
    routed_lengths: np.ndarray,
    counts: np.ndarray,
) -> np.ndarray:
    """Return each id's destination. Also count the ids of every destination, and of every bag there."""
    shards = column_on.shape[1]
    banks = len(widths) // shards
    destinations, start = np.empty(len(values), np.int32), 0
    for sample in range(lengths.shape[0]):
        for feature in range(lengths.shape[1]):
            at, stop = start, start + lengths[sample, feature]
            table = table_of[feature]
            split = owners[table, 0] != owners[table, -1]
            while at < stop:
                shard = owners[table, partition_of(values[at]) if split else 0]
                run = 1 if split else stop - at
                to = shard * banks + bank_of[feature]
                for i in range(at, at + run):
                    destinations[i] = to
                routed_lengths[bag_starts[to] + sample * widths[to] + column_on[feature, shard]] += run
                counts[to] += run
                at += run
            start = stop
    return destinations


@kernel
def _scatter(source: np.ndarray, destinations: np.ndarray, next_free: np.ndarray) -> np.ndarray:
    """Group `source` by destination, keeping its order. `next_free` starts as each destination's offset."""
    target = np.empty_like(source)
    for i in range(len(source)):
        target[next_free[destinations[i]]] = source[i]
        next_free[destinations[i]] += 1
    return target
