"""Loads what a shard owns from rows that any number of shards saved."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass

import numpy as np

from ..embedding.shard import Shard
from ..sharding.plan import ShardingPlan
from ..storage.layout import UNTRAINED
from .archive import Archive
from .folder import Folder
from .manifest import CounterFile, DamageError, Layer, Manifest, explaining_damage
from .mirror import Mirror
from .rowfile import read_rows


@dataclass(frozen=True)
class SavedRows:
    """The rows that shards begin with: those of a run's checkpoint, or of a save of `EmbeddingTables`."""

    folder: Folder
    step: int
    tables: Sequence[str]
    """All that were saved, in the order in which the files number them."""
    taken: Mapping[str, int]
    """The tables to load, each with its count of rows."""
    layers: Sequence[Layer]
    counters: Sequence[CounterFile]
    expired: Mapping[str, int]
    explain: Callable[[DamageError], str]
    mirror: Mirror | None = None

    @staticmethod
    def of(archive: Archive, manifest: Manifest, tables: Sequence[str], mirror: Mirror | None = None) -> "SavedRows":
        """Return these tables' rows in a run's checkpoint."""
        return SavedRows(
            folder=archive.folder,
            step=manifest.step,
            tables=manifest.settings["tables"],
            taken={name: manifest.history.tables[name]["rows"] for name in tables},
            layers=manifest.layers,
            counters=manifest.counters,
            expired=manifest.descent.expired,
            explain=archive.explain,
            mirror=mirror,
        )

    def explaining_damage(self) -> AbstractContextManager[None]:
        """Turn a DamageError in the block into a StorageError with the message of `explain`."""
        return explaining_damage(self.explain)


def restore_rows(saved: SavedRows, plan: ShardingPlan, rank: int, shard: Shard) -> Iterator[int]:
    """Write the shard's rows to its store, and yield how many each chunk added.

    The newest layer goes first, so each row is written once.
    """
    number_of = {name: number for number, name in enumerate(plan.config.tables)}
    numbers = np.array([number_of[name] if name in saved.taken else -1 for name in saved.tables])
    expired = np.array([saved.expired.get(name, UNTRAINED) for name in saved.tables])
    owners = plan.owners(rank)

    def owned(tables: np.ndarray, partitions: np.ndarray) -> np.ndarray:
        return (owners[numbers[tables], partitions] == rank) & (numbers[tables] >= 0)

    with saved.explaining_damage():
        for file in (file for layer in reversed(saved.layers) for file in layer.files):
            span = np.arange(file.partitions[0], file.partitions[1] + 1)
            if not owned(np.array(file.tables)[:, None], span).any():
                continue
            folder = saved.mirror.holding(saved.folder, file) if saved.mirror else saved.folder
            for records in read_rows(folder, file, owned):
                alive = records["step"] > expired[records["table"]]
                records["table"] = numbers[records["table"]]
                # Tables that shared a bank when they were saved may not share one now.
                for cache in shard.caches:
                    new = alive & np.isin(records["table"], cache.bank.tables)
                    new &= records["step"] > cache.store.expired_through
                    if not new.any():
                        continue
                    new[new] = ~cache.store.holds(records["table"][new], records["id"][new])
                    cache.store.write(records if new.all() else records.compress(new))
                    cache.row_counter.add(records["table"][new], records["step"][new])
                    yield int(new.sum()) if cache in shard.own_caches else 0


def restore_counters(saved: SavedRows, plan: ShardingPlan, rank: int, shard: Shard) -> None:
    """Load the shard's part of the admission counters. Those of a table whose size differs start from nothing."""
    owners, tables = plan.owners(rank), list(plan.config.tables)
    for file in (file for file in saved.counters if file.table in saved.taken):
        number = tables.index(file.table)
        if number in shard.admissions and file.counters == plan.config.tables[file.table].admit_counters:
            with saved.explaining_damage():
                shard.admissions[number].load(Archive(saved.folder).read_whole(file), owners[number] == rank)
