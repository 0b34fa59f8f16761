"""The input dist: sends each id of a step to the shard that owns its row."""

import numpy as np

from app.collectives import Channel
from app.data.batch import Jagged, offsets_of
from app.data.order import Cut
from app.jit import kernel
from app.sharding.plan import EVERY_SHARD, Plan, partition_of


class Router:
    """A destination is one bank on one shard, numbered `shard * banks + bank`."""

    def __init__(self, plan: Plan, channel: Channel) -> None:
        self._channel, self._banks = channel, len(plan.banks)
        features = plan.config.features
        number_of = {feature.key: number for number, feature in enumerate(features)}
        self._homes = np.array([plan.homes[feature.table_number] for feature in features])
        self._owners = plan.row_wise_owners
        self._bank_of = np.zeros(len(features), np.int64)
        self._column_on = np.zeros((len(features), plan.ranks), np.int64)
        widths = []
        for shard in range(plan.ranks):
            for bank_number, bank in enumerate(plan.banks_on(shard)):
                served = [number_of[feature.key] for feature in bank.features]
                self._bank_of[served], self._column_on[served, shard] = bank_number, np.arange(len(served))
                widths.append(len(served))
        self._widths = np.array(widths)

    def route(self, ids: Jagged, cut: Cut) -> list[Jagged]:
        """Takes this rank's samples. Returns, for each bank, its shard's part of all samples, in step order."""
        if len(self._widths) == 1:
            return [ids]
        parts, banks = self._split(ids), self._banks
        outgoing = [
            [array for part in parts[shard * banks : (shard + 1) * banks] for array in part.arrays()]
            for shard in range(self._channel.size)
        ]
        received = self._channel.swap_arrays(outgoing)
        arrays_per_part, result = len(ids.arrays()), []
        for bank in range(banks):
            width, first = self._widths[self._channel.rank * banks + bank], bank * arrays_per_part
            shares = [
                Jagged.from_arrays(arrays[first : first + arrays_per_part], samples, width)
                for arrays, samples in zip(received, cut.sizes.sum(axis=0), strict=True)
            ]
            micro_batches = [
                share.slice(*cut.round_in_share(round_, rank))
                for round_ in range(cut.rounds)
                for rank, share in enumerate(shares)
            ]
            result.append(Jagged.concat(micro_batches))
        return result

    def _split(self, ids: Jagged) -> list[Jagged]:
        bag_starts = offsets_of(self._widths * len(ids))
        lengths, counts = np.zeros(bag_starts[-1], np.int32), np.zeros(len(self._widths), np.int64)
        tables = self._homes, self._owners, self._bank_of, self._column_on, self._widths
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


@kernel
def _address(
    lengths: np.ndarray,
    values: np.ndarray,
    homes: np.ndarray,
    row_wise_owners: np.ndarray,
    bank_of: np.ndarray,
    column_on: np.ndarray,
    widths: np.ndarray,
    bag_starts: np.ndarray,
    routed_lengths: np.ndarray,
    counts: np.ndarray,
) -> np.ndarray:
    """Each id's destination. Also counts the ids of every destination, and of every bag there."""
    shards = column_on.shape[1]
    banks = len(widths) // shards
    destinations, start = np.empty(len(values), np.int32), 0
    for sample in range(lengths.shape[0]):
        for feature in range(lengths.shape[1]):
            at, stop = start, start + lengths[sample, feature]
            while at < stop:
                split = homes[feature] == EVERY_SHARD
                shard = row_wise_owners[partition_of(values[at])] if split else homes[feature]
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
    target = np.empty_like(source)
    for i in range(len(source)):
        target[next_free[destinations[i]]] = source[i]
        next_free[destinations[i]] += 1
    return target
