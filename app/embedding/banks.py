"""Groups tables into banks, and divides a shard's cache among them.

A bank is the tables whose rows have one layout. They share a cache tensor, a store and each kernel call.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from app.config import Config, Feature
from app.embedding.optimizers import row_layout
from app.embedding.slots import MAX_SLOTS
from app.storage.layout import RowLayout


@dataclass(frozen=True)
class Bank:
    layout: RowLayout
    frozen: bool
    features: list[Feature]

    @property
    def tables(self) -> np.ndarray:
        """The table number of each feature."""
        return np.array([feature.table_number for feature in self.features], np.int32)

    @property
    def most_rows(self) -> int:
        rows = {feature.table_number: feature.table.rows or MAX_SLOTS for feature in self.features}
        return min(sum(rows.values()), MAX_SLOTS)


def banks_of(config: Config) -> list[Bank]:
    features: dict[tuple[int, bool], list[Feature]] = {}
    for feature in config.features:
        features.setdefault((feature.table.dim, feature.table.frozen), []).append(feature)
    return [
        Bank(row_layout(config.embedding, dim, frozen), frozen, members) for (dim, frozen), members in features.items()
    ]


def divide_cache(size: int, banks: Sequence[Bank], needed: Sequence[int]) -> list[int]:
    """Slots for each bank: the rows it needs, and spare bytes in proportion, up to all the rows it can have."""
    slots = list(needed)
    spare = size - sum(rows * bank.layout.row_bytes for rows, bank in zip(needed, banks, strict=True))
    demand = [(rows + 1) * bank.layout.row_bytes for rows, bank in zip(needed, banks, strict=True)]
    total = sum(demand)
    # Banks that fill up soonest go first, so that what they cannot use is left to the others.
    for i in sorted(range(len(banks)), key=lambda i: (banks[i].most_rows - needed[i]) / (needed[i] + 1)):
        row_bytes = banks[i].layout.row_bytes
        extra = min(spare * demand[i] // total // row_bytes, banks[i].most_rows - needed[i])
        slots[i] += extra
        spare, total = spare - extra * row_bytes, total - demand[i]
    return slots
