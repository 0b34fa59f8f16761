"""Loads the rows that a shard owns from a checkpoint that any number of shards wrote."""

from collections.abc import Iterator

import numpy as np

from app.checkpoint.archive import Archive
from app.checkpoint.manifest import Manifest
from app.checkpoint.mirror import Mirror
from app.checkpoint.rowfile import read_rows
from app.embedding.shard import Shard
from app.sharding.plan import Plan


def restore_rows(
    archive: Archive, manifest: Manifest, plan: Plan, rank: int, shard: Shard, mirror: Mirror | None
) -> Iterator[int]:
    """Yields how many rows each chunk added. The newest layer goes first, so each row is written once."""
    owners = plan.owners(rank)

    def owned(tables: np.ndarray, partitions: np.ndarray) -> np.ndarray:
        return owners[tables, partitions] == rank

    with archive.explaining_damage():
        for file in (file for layer in reversed(manifest.layers) for file in layer.files):
            span = np.arange(file.partitions[0], file.partitions[1] + 1)
            if not owned(np.array(file.tables)[:, None], span).any():
                continue
            folder = mirror.holding(archive.folder, file) if mirror else archive.folder
            for records in read_rows(folder, file, owned):
                # Tables that shared a bank when they were saved may not share one now.
                for cache in shard.caches:
                    if not (new := np.isin(records["table"], cache.bank.tables)).any():
                        continue
                    new[new] = ~cache.store.holds(records["table"][new], records["id"][new])
                    cache.store.write(records if new.all() else records.compress(new))
                    shard.count_rows(records["table"][new])
                    yield int(new.sum()) * (cache in shard.own_caches)
