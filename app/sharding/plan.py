"""Decides which shard owns each row."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from app.config import Config
from app.embedding.banks import Bank, banks_of
from app.hashing import U64, mix
from app.jit import kernel

PARTITIONS = 1024
EVERY_SHARD = -1
_BAG_COST = 8  # Sending a pooled vector and its gradient costs about as much as looking up this many ids.


@kernel
def partition_of(row_id: int) -> np.int64:
    return np.int64(mix(U64(row_id)) % U64(PARTITIONS))


@kernel
def _partitions_of(ids: np.ndarray) -> np.ndarray:
    partitions = np.empty(len(ids), np.int64)
    for i in range(len(ids)):
        partitions[i] = partition_of(ids[i])
    return partitions


def partitions_of(ids: np.ndarray) -> np.ndarray:
    """The virtual partition that each id hashes to."""
    return _partitions_of(np.require(ids, requirements=["C", "A", "W"]))


@dataclass(frozen=True)
class Plan:
    config: Config
    shards: range
    """The ranks that hold rows."""
    homes: list[int]
    """For each table, its rank if it is table-wise, or EVERY_SHARD if it is row-wise."""

    @property
    def ranks(self) -> int:
        return self.shards.stop

    @cached_property
    def banks(self) -> list[Bank]:
        return banks_of(self.config)

    @cached_property
    def row_wise_owners(self) -> np.ndarray:
        """The rank of each partition. A shard owns a contiguous range of them."""
        return self.shards.start + np.arange(PARTITIONS) * len(self.shards) // PARTITIONS

    def holds(self, rank: int, table: int) -> bool:
        return rank in self.shards and self.homes[table] in (rank, EVERY_SHARD)

    def banks_on(self, rank: int) -> list[Bank]:
        """Every bank, cut down to the features that this rank serves, which may be none."""
        return [
            replace(bank, features=[item for item in bank.features if self.holds(rank, item.table_number)])
            for bank in self.banks
        ]

    def partition_owners(self, tables: np.ndarray | int, partitions: np.ndarray) -> np.ndarray:
        homes = np.array(self.homes)[tables]
        return np.where(homes == EVERY_SHARD, self.row_wise_owners[partitions], homes)

    def owners(self, table: int, ids: np.ndarray) -> np.ndarray:
        return self.partition_owners(table, partitions_of(ids))


def make_plan(config: Config, shards: range, ids_per_sample: list[float]) -> Plan:
    """`auto` splits a table that would overload one shard, and gives each other to the least busy shard.

    `ids_per_sample` has the mean bag length of each of the config's features.
    """
    tables = list(config.tables.values())
    work, size = np.zeros(len(tables)), np.zeros(len(tables))
    for feature, ids in zip(config.features, ids_per_sample, strict=True):
        work[feature.table_number] += (ids + _BAG_COST) * feature.table.dim
        size[feature.table_number] = (feature.table.rows or 0) * feature.table.dim
    homes, load = [EVERY_SHARD] * len(tables), np.zeros(len(shards))
    for number in np.argsort(-work, kind="stable"):
        too_much = work[number] > work.sum() / len(shards) or size[number] > size.sum() / len(shards)
        if tables[number].sharding == "table_wise" or (tables[number].sharding == "auto" and not too_much):
            homes[number] = shards[load.argmin()]
            load[load.argmin()] += work[number]
    return Plan(config, shards, homes)
