"""Writes the tables to a folder: each shard its changed rows, and then the first rank the manifest."""

import dataclasses
import re
import uuid
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from typing import Any

from ..checkpoint.archive import Archive
from ..checkpoint.folder import Folder
from ..checkpoint.manifest import CounterFile, DamageError, Layer, RowFile
from ..checkpoint.resumable import table_settings
from ..checkpoint.shard_files import ShardFiles, describe_whole, expired_at, layers_to_keep
from ..checkpoint.tables_manifest import NAME, TablesManifest
from ..config import SparseConfig
from ..distributed.agreement import on_every_rank
from ..errors import EmbankError, InputError
from ..storage.layout import UNTRAINED
from ..system.interrupts import deferring_interrupts
from .sharded import ShardedTables
from .states import Stateful, check_stateful, encode_states

_OWN_FILE = r"files/tables-[0-9a-f]{16}-.*"


def stored_settings(config: SparseConfig) -> dict[str, Any]:
    """Return the settings that say what the stored numbers mean, under the keys that a run's checkpoint uses."""
    settings = {
        "tables": [*config.tables],
        "run.seed": config.seed,
        "embedding.init_scale": config.embedding.init_scale,
    }
    for name in config.tables:
        settings |= {f"tables.{name}.{key}": value for key, value in table_settings(config, name).items()}
    return settings


class Save:
    """One save of the tables. A folder holds either the earlier save or this one, at every moment."""

    def __init__(self, tables: ShardedTables, folder: Folder, objects: Mapping[str, Stateful]) -> None:
        self._tables, self._folder, self._objects = tables, folder, objects
        self._is_first = tables.world.rank == 0
        self._kept: list[Layer] = []
        self._states = b""

    def write(self) -> None:
        """Write the save, and return once it is durable. It is a collective."""
        tables, group = self._tables, self._tables.process_group
        name = on_every_rank(group, "is saving", self._begin)[0]
        rows = {table: counters["rows"] for table, counters in tables.counters().items()}
        since = on_every_rank(group, "is saving", lambda: self._choose_layers(sum(rows.values())))[0]
        with deferring_interrupts():
            files = ShardFiles(tables.shard, tables.config.tables, since)

        def write_own() -> list[list[dict]]:
            files.write(self._folder, f"files/tables-{name}-rank-{group.rank}")
            return [list(map(dataclasses.asdict, own)) for own in (files.rows, files.counters)]

        with ExitStack() as until_committed:
            try:
                manifest = self._manifest(name, rows, on_every_rank(group, "is saving", write_own))
                until_committed.enter_context(deferring_interrupts())  # A handler's own save would delete these files.
                on_every_rank(group, "is saving", lambda: self._complete(manifest) if self._is_first else None)
            except EmbankError:
                files.delete_after_failure(self._folder)
                raise
            on_every_rank(group, "is saving", lambda: self._commit(manifest) if self._is_first else None)
            tables.own_saves.add(name)

    def _begin(self) -> str:
        check_stateful(self._objects)
        if self._is_first and self._objects:
            self._states = encode_states(self._objects)
        return uuid.uuid4().hex[:16]

    def _choose_layers(self, live_rows: int) -> int:
        """Keep what the folder has of these very rows, and return the step after which rows must be written."""
        with suppress(FileNotFoundError, DamageError):
            if self._is_first:
                earlier = TablesManifest.decode(self._folder.read(NAME), self._folder.show(NAME))
                if earlier.name in self._tables.own_saves and not Archive(self._folder).first_missing(earlier.files):
                    self._kept = layers_to_keep(earlier.layers, live_rows)
        return self._kept[-1].step if self._kept else UNTRAINED

    def _manifest(self, name: str, rows: dict[str, int], shards: list[list[list[dict]]]) -> TablesManifest:
        tables, new = self._tables, [RowFile(**file) for files, _ in shards for file in files]
        return TablesManifest(
            name=name,
            step=tables.steps,
            settings=stored_settings(tables.config),
            fitted=tables.decoder.fitted,
            rows=rows,
            expired=expired_at(tables.steps, tables.config.tables, tables.expired),
            layers=[*self._kept, Layer(tables.steps, new)] if new else self._kept,
            counters=[CounterFile(**file) for _, files in shards for file in files],
            states=describe_whole(f"files/tables-{name}-states.pt", self._states) if self._states else None,
        )

    def _complete(self, manifest: TablesManifest) -> None:
        """Write the last file, and check that the first rank sees those of the others."""
        if manifest.states:
            self._folder.write(manifest.states.name, self._states)
        if missing := Archive(self._folder).first_missing(manifest.files):
            raise InputError(
                f"{self._folder.show(missing)} was written, but rank 0 cannot see it. Give every rank the same folder, "
                "on a shared file system or an object store."
            )

    def _commit(self, manifest: TablesManifest) -> None:
        self._folder.write(NAME, manifest.encode())
        needed = {file.name for file in manifest.files}
        for name in self._folder.names("files"):
            if name not in needed and re.fullmatch(_OWN_FILE, name):
                self._folder.delete(name)
