"""The types in which a table's numbers travel between ranks, and the bytes that they take.

The planner compares the two exchanges by these bytes, and training counts them. Each byte is charged to the rank whose
samples cause it, whichever way it travels.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch

from ..config import SparseConfig, TableConfig
from .plan import TablePlacement

_ID, _TABLE, _LENGTH, _WEIGHT, _USES = 8, 4, 4, 4, 4


class Wire(NamedTuple):
    out: torch.dtype
    """Of vectors or rows, on their way from the shard."""
    back: torch.dtype
    """Of their gradients."""

    @staticmethod
    def for_vectors(config: SparseConfig) -> "Wire":
        out = getattr(torch, config.wire_dtype)
        return Wire(out, torch.float32 if out == torch.float32 else torch.bfloat16)  # float16 would underflow.

    @staticmethod
    def for_rows(config: SparseConfig, dtype: str) -> "Wire":
        """Rows that are stored in 16 bits travel as they are, which loses nothing."""
        wire = Wire.for_vectors(config)
        return wire if dtype == "float32" else wire._replace(out=getattr(torch, dtype))


@dataclass(frozen=True)
class TableTraffic:
    """Works out the bytes that one rank's samples cause for one table in a step."""

    config: SparseConfig
    table: TableConfig
    place: TablePlacement
    rank: int

    @property
    def remote_share(self) -> float:
        """The fraction of the table that lies on other ranks."""
        return 1 - (self.rank in self.place.ranks) / len(self.place.ranks)

    def pooled(self, samples: float, remote_ids: float, weighted: bool) -> float:
        """Every other shard gets each bag's length and its own ids, returns a vector, and gets a gradient."""
        shards, wire = self.place.ranks, Wire.for_vectors(self.config)
        remote = hops = len(shards) - (self.rank in shards)
        if self.place.sharding == "table_row_wise":  # To one shard of the host, and from there to this rank.
            hops = len(shards) - (shards[self.rank % len(shards)] == self.rank)
        vector = self.table.dim * (wire.out.itemsize + wire.back.itemsize)
        bags = samples * len(self.table.features)
        return remote_ids * (_ID + _WEIGHT * weighted) + bags * (remote * _LENGTH + hops * vector)

    def rows(self, remote_rows: float, counted: bool) -> float:
        """Each distinct row of another shard is asked for, and comes. Unless it is frozen, its gradient goes back."""
        wire = Wire.for_rows(self.config, self.config.embedding_of(self.table).dtype)
        row = self.table.dim * (wire.out.itemsize + wire.back.itemsize * (not self.table.frozen))
        return remote_rows * (_ID + _TABLE + _USES * counted + row)

    def replicated(self, own_rows: float, all_rows: float) -> float:
        """The other copies hear of this rank's rows, and a ring all-reduce sums the gradients of all ranks' rows."""
        others = len(self.place.ranks) - 1
        gradients = all_rows * self.table.dim * 4 * (not self.table.frozen)
        return others * (own_rows * (_ID + _TABLE) + 2 * gradients / (others + 1))
