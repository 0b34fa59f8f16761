"""Loads what a shard owns from a checkpoint that any number of shards wrote."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from ..embedding.shard import Shard
from ..sharding.plan import ShardingPlan
from ..storage.layout import UNTRAINED
from .archive import Archive
from .manifest import Manifest
from .mirror import Mirror
from .rowfile import read_rows


@dataclass(frozen=True)
class Origin:
    """The checkpoint that an attempt begins from: the run's own, or another's."""

    archive: Archive
    manifest: Manifest
    tables: Sequence[str]
    """Those to take."""
    mirror: Mirror | None = None


def restore_rows(origin: Origin, plan: ShardingPlan, rank: int, shard: Shard) -> Iterator[int]:
    """Yields how many rows each chunk added. The newest layer goes first, so each row is written once."""
    archive, manifest = origin.archive, origin.manifest
    saved = manifest.settings["tables"]
    number_of = {name: number for number, name in enumerate(plan.config.tables)}
    numbers = np.array([number_of[name] if name in origin.tables else -1 for name in saved])
    expired = np.array([manifest.descent.expired.get(name, UNTRAINED) for name in saved])
    owners = plan.owners(rank)

    def owned(tables: np.ndarray, partitions: np.ndarray) -> np.ndarray:
        return (owners[numbers[tables], partitions] == rank) & (numbers[tables] >= 0)

    with archive.explaining_damage():
        for file in (file for layer in reversed(manifest.layers) for file in layer.files):
            span = np.arange(file.partitions[0], file.partitions[1] + 1)
            if not owned(np.array(file.tables)[:, None], span).any():
                continue
            folder = origin.mirror.holding(archive.folder, file) if origin.mirror else archive.folder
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
                    cache.census.add(records["table"][new], records["step"][new])
                    yield int(new.sum()) if cache in shard.own_caches else 0


def restore_counters(origin: Origin, plan: ShardingPlan, rank: int, shard: Shard) -> None:
    """Counters of another size start from nothing."""
    owners, tables = plan.owners(rank), list(plan.config.tables)
    for file in (file for file in origin.manifest.counters if file.table in origin.tables):
        number = tables.index(file.table)
        if number in shard.admissions and file.counters == plan.config.tables[file.table].admit_counters:
            with origin.archive.explaining_damage():
                shard.admissions[number].load(origin.archive.read_whole(file), owners[number] == rank)
