"""The input dist: sends each id of a step to the shard that owns its row."""

import itertools
from collections.abc import Sequence

import numpy as np

from ..data.batch import Jagged, offsets_of
from ..data.order import MicroBatchLayout
from ..distributed.process_group import ProcessGroup
from ..embedding.distinct import Distinct, RoutedBags
from ..kernels.hashing import partition_of
from ..kernels.jit import kernel
from .plan import ShardingPlan


class InputDist:
    """Routes one rank's ids. A destination is one bank on one shard, numbered `shard * banks + bank`."""

    def __init__(self, plan: ShardingPlan, rank: int) -> None:
        self._rank, self._trainers = rank, plan.topology.trainers
        self._banks = plan.banks_on(rank)
        self._tables = [bank.tables for bank in self._banks]
        features = plan.config.features
        self._table_of = np.array([feature.table_number for feature in features])
        self._owners = plan.owners(rank)
        self._bank_of = np.zeros(len(features), np.int64)
        self._column_on = np.zeros((len(features), plan.ranks), np.int64)
        widths = []
        for shard in range(plan.ranks):
            for bank_number, bank in enumerate(plan.banks_on(shard)):
                stays_home = bank.replicated and shard != rank
                served = [] if stays_home else bank.columns
                self._bank_of[served], self._column_on[served, shard] = bank_number, np.arange(len(served))
                widths.append(len(served))
        self._widths = np.array(widths)

    def route(self, ids: Jagged, layout: MicroBatchLayout, process_group: ProcessGroup) -> list[RoutedBags]:
        """Exchange this rank's ids. Return, for each bank, its shard's part of all ranks' samples, in step order.

        It is a collective. A replicated bank keeps this rank's bags. Ranks exchange that bank's distinct rows instead,
        since every copy updates them all.
        """
        parts, banks, rank = (
            [ids] if len(self._widths) == 1 else self._split(ids),
            len(self._banks),
            self._rank,
        )
        own = parts[rank * banks : (rank + 1) * banks]
        copied = {i: Distinct.of(own[i], self._tables[i]) for i, bank in enumerate(self._banks) if bank.replicated}

        def message(shard: int, bank: int) -> list[np.ndarray]:
            if bank not in copied:
                return parts[shard * banks + bank].arrays()
            return [keys if shard in self._trainers else keys[:0] for keys in (copied[bank].tables, copied[bank].ids)]

        outgoing = [[x for bank in range(banks) for x in message(shard, bank)] for shard in range(process_group.size)]
        received, result = list(map(iter, process_group.all_to_all_arrays(outgoing))), []
        for bank in range(banks):
            arrays = [list(itertools.islice(inbox, len(message(rank, bank)))) for inbox in received]
            if bank in copied:
                tables, row_ids = zip(*arrays, strict=True)
                result.append(RoutedBags(own[bank], copied[bank].among(tables, row_ids, rank)))
            else:
                bags = _in_step_order(arrays, len(self._tables[bank]), layout)
                result.append(RoutedBags(bags, Distinct.of(bags, self._tables[bank])))
        return result

    def _split(self, ids: Jagged) -> list[Jagged]:
        """Return the ids for each destination. Every part keeps all samples, with empty bags where need be."""
        bag_starts = offsets_of(self._widths * len(ids))
        lengths, counts = np.zeros(bag_starts[-1], np.int32), np.zeros(len(self._widths), np.int64)
        tables = self._table_of, self._owners, self._bank_of, self._column_on, self._widths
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
