"""Which ranks hold each row."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

import numpy as np

from ..config import SparseConfig
from ..embedding.banks import Bank, banks_of
from ..kernels.hashing import PARTITIONS


@dataclass(frozen=True)
class Topology:
    """The ranks of a run: which host each is on, and whether it has samples, rows or both."""

    hosts: tuple[str, ...]
    """Each rank's host."""
    shard_actors: int = 0
    """How many of the last ranks hold rows and no samples. If none, every rank has both."""

    @property
    def trainers(self) -> range:
        """The ranks that have samples and run the dense model."""
        return range(len(self.hosts) - self.shard_actors)

    @property
    def shards(self) -> range:
        """The ranks that hold sharded rows."""
        return range(len(self.trainers) if self.shard_actors else 0, len(self.hosts))

    @property
    def shards_by_host(self) -> list[tuple[int, ...]]:
        groups: dict[str, list[int]] = {}
        for rank in self.shards:
            groups.setdefault(self.hosts[rank], []).append(rank)
        return list(map(tuple, groups.values()))


@dataclass(frozen=True)
class TablePlacement:
    """A table's sharding type, and the ranks that hold its rows.

    A replicated table is whole on each of its ranks. Any other table's partitions are divided among its ranks in even
    ranges.
    """

    sharding: str
    ranks: tuple[int, ...]
    exchange: Literal["pooled", "rows"] = "pooled"
    """It means nothing for a replicated table, which takes part in neither."""

    @property
    def replicated(self) -> bool:
        return self.sharding == "replicated"

    def owners(self, asker: int) -> np.ndarray:
        """Return the rank that serves each partition to the rank `asker`: [partitions]."""
        ranks = (asker,) if self.replicated and asker in self.ranks else self.ranks
        return np.array(ranks, np.int32)[np.arange(PARTITIONS) * len(ranks) // PARTITIONS]


@dataclass(frozen=True)
class ShardingPlan:
    """The placement of every table on a topology. All ranks have the same plan."""

    config: SparseConfig
    topology: Topology
    places: list[TablePlacement]
    """A placement for each table, in the config's order."""

    @property
    def ranks(self) -> int:
        """The world size, shard actors included."""
        return len(self.topology.hosts)

    @cached_property
    def banks(self) -> list[Bank]:
        """The banks of all tables, on whichever ranks they are."""
        if self.ranks == 1:  # Nothing travels, so every table is pooled where it lies.
            return banks_of(self.config)
        return banks_of(self.config, ["none" if place.replicated else place.exchange for place in self.places])

    def holds(self, rank: int, table: int) -> bool:
        """Return whether this rank has any rows of this table."""
        return rank in self.places[table].ranks

    def banks_on(self, rank: int) -> list[Bank]:
        """Return every bank, cut down to the features that this rank serves, which may be none."""
        return [
            replace(bank, features=[item for item in bank.features if self.holds(rank, item.table_number)])
            for bank in self.banks
        ]

    def owners(self, asker: int) -> np.ndarray:
        """Return the rank that serves each partition to the rank `asker`: [tables, partitions]."""
        return np.stack([place.owners(asker) for place in self.places])

    def shares(self, rank: int) -> np.ndarray:
        """Return the fraction of each table that this rank holds: [tables]."""
        return np.array([(rank in p.ranks) / (1 if p.replicated else len(p.ranks)) for p in self.places])
