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
def shard_of(row_id: int, shards: int) -> int:
    """An id hashes to a virtual partition, and each shard owns a contiguous range of partitions."""
    return int(np.int64(mix(U64(row_id)) % U64(PARTITIONS)) * shards // PARTITIONS)


@kernel
def _shards_of(ids: np.ndarray, shards: int) -> np.ndarray:
    owners = np.empty(len(ids), np.int64)
    for i in range(len(ids)):
        owners[i] = shard_of(ids[i], shards)
    return owners


@dataclass(frozen=True)
class Plan:
    config: Config
    shards: int
    homes: list[int]
    """For each table, its shard if it is table-wise, or EVERY_SHARD if it is row-wise."""

    @cached_property
    def banks(self) -> list[Bank]:
        return banks_of(self.config)

    def holds(self, shard: int, table: int) -> bool:
        return self.homes[table] in (shard, EVERY_SHARD)

    def banks_on(self, shard: int) -> list[Bank]:
        """Every bank, cut down to the features that this shard serves, which may be none."""
        return [
            replace(bank, features=[item for item in bank.features if self.holds(shard, item.table_number)])
            for bank in self.banks
        ]

    def owners(self, table: int, ids: np.ndarray) -> np.ndarray:
        if self.homes[table] == EVERY_SHARD:
            return _shards_of(np.require(ids, requirements=["C", "W"]), self.shards)
        return np.full(len(ids), self.homes[table])


def make_plan(config: Config, shards: int, ids_per_sample: list[float]) -> Plan:
    """`auto` splits a table that would overload one shard, and gives each other to the least busy shard.

    `ids_per_sample` has the mean bag length of each of the config's features.
    """
    tables = list(config.tables.values())
    work, size = np.zeros(len(tables)), np.zeros(len(tables))
    for feature, ids in zip(config.features, ids_per_sample, strict=True):
        work[feature.table_number] += (ids + _BAG_COST) * feature.table.dim
        size[feature.table_number] = (feature.table.rows or 0) * feature.table.dim
    homes, load = [EVERY_SHARD] * len(tables), np.zeros(shards)
    for number in np.argsort(-work, kind="stable"):
        too_much = work[number] > work.sum() / shards or size[number] > size.sum() / shards
        if tables[number].sharding == "table_wise" or (tables[number].sharding == "auto" and not too_much):
            homes[number] = int(load.argmin())
            load[homes[number]] += work[number]
    return Plan(config, shards, homes)
