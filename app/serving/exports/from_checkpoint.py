"""Writes a checkpoint as an export, whole or as a delta, one file's rows at a time."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch

from ...checkpoint.archive import Archive
from ...checkpoint.dense_file import split_dense
from ...checkpoint.manifest import Manifest
from ...checkpoint.pinning import noticing_retirement
from ...checkpoint.resumable import with_implied_settings
from ...checkpoint.rowfile import read_rows
from ...errors import InputError
from ...storage.layout import UNTRAINED
from ...storage.precision import to_float32
from ...tracking.progress_bar import progress_bar
from .checked_file import row_bytes
from .description import (
    DESCRIPTION,
    MODEL,
    PARTITION_BITS,
    Description,
    Precision,
    Table,
    files_of,
    overlapping,
)
from .names import IdNames
from .table_files import Rows, encode, with_checksums, write_file
from .whole_files import code_checksums

_OF_DATA = (
    *("label", "label_threshold", "positive_label", "dense", "transforms", "sample_weight"),
    *("list_separator", "columns", "decimal", "encoding"),
)
_OF_TABLE = ("dim", "features", "weights", "pooling", "buckets", "last")


def scoring_settings(manifest: Manifest) -> dict[str, Any]:
    """Return the part of a checkpoint's config that scoring needs. It names no path."""
    fixed, config = with_implied_settings(manifest.settings), manifest.config
    data = {key: fixed[f"data.{key}"] for key in _OF_DATA}
    data |= {key: config["data"][key] for key in ("group", "delimiter") if config}
    tables = {
        name: {key: fixed[f"tables.{name}.{key}"] for key in _OF_TABLE}
        | {key: config["tables"][name][key] for key in ("rows", "hash") if config}
        for name in fixed["tables"]
    }
    return {"data": data, "tables": tables, "model": {key: fixed[f"model.{key}"] for key in ("name", "options")}}


def describe(manifest: Manifest, dtype: Precision = "float32", since: int | None = None) -> Description:
    """Return the description of a checkpoint's export, still without its files' sizes and checksums."""
    descent, base = manifest.descent, None
    if since is not None:
        if not 0 < since <= manifest.step:
            raise InputError(f"--since is {since}. Give the step of an earlier export, from 1 to {manifest.step}.")
        base = {"model": descent.trained_by(since), "step": since}
    tables = [
        Table(
            name=name,
            dim=manifest.settings[f"tables.{name}.dim"],
            rows=manifest.history.tables[name]["rows"],
            named=False,
            whole=since is None or descent.created.get(name, 0) >= since,
            expired_through=descent.expired.get(name, UNTRAINED),
        )
        for name in manifest.settings["tables"]
    ]
    model = descent.attempts[-1][0]
    return Description(model, manifest.step, base, dtype, scoring_settings(manifest), manifest.fitted, "", tables)


@dataclass(frozen=True)
class Exporter:
    """Writes the export that `description` describes from a checkpoint. With `names`, string ids stay strings."""

    archive: Archive
    manifest: Manifest
    description: Description
    names: IdNames | None = None

    def write(self, folder: Path) -> Description:
        """Write the weights, the tables and `export.json`, and return the completed description.

        Any code must be in the folder already, for its checksums.
        """
        folder.mkdir(exist_ok=True)
        with self.archive.explaining_damage(), noticing_retirement(self.archive, self.manifest):
            weights, _ = split_dense(self.archive.read_whole(self.manifest.dense))
            dense = safetensors.torch.save(weights)
            (folder / MODEL).write_bytes(dense)
            with progress_bar("Exported", sum(table.rows for table in self.description.tables)) as advance:
                tables = [self._write_table(folder, *table, advance) for table in enumerate(self.description.tables)]
        dense_sha256, code = hashlib.sha256(dense).hexdigest(), code_checksums(folder)
        description = replace(self.description, dense_sha256=dense_sha256, tables=tables, code_sha256=code)
        (folder / DESCRIPTION).write_bytes(description.encode())
        return description

    def _write_table(self, folder: Path, number: int, table: Table, advance: Callable[[int], None]) -> Table:
        names = self.names if self.names and number in self.names.tables else None
        sizes = []
        for part in range(2**table.bits):
            rows = self._rows(number, table, part)
            if names:
                rows = replace(rows, names=names.of(number, part, rows.ids))
            sizes.append(write_file(folder / table.path(part), rows, table, self.description.dtype))
            advance(table.rows_of_file(part))
        return with_checksums(folder, replace(table, named=names is not None, file_bytes=sizes), self.description.dtype)

    def _rows(self, number: int, table: Table, part: int) -> Rows:
        """Return the newest version of each row that belongs in one of a table's files."""
        base, dtype = self.description.base, self.description.dtype
        after = max(table.expired_through, base["step"] if base and not table.whole else UNTRAINED)
        span = overlapping(part, table.bits, PARTITION_BITS)
        first, last = span[0], span[-1]

        def wanted(tables: np.ndarray, partitions: np.ndarray) -> np.ndarray:
            return (tables == number) & (first <= partitions) & (partitions <= last)

        parts = [Rows.empty(row_bytes(table.dim, dtype))]
        for file in (file for layer in reversed(self.manifest.layers) if layer.step > after for file in layer.files):
            if number in file.tables and file.partitions[0] <= last and first <= file.partitions[1]:
                for records in read_rows(self.archive.folder, file, wanted):
                    kept = (records["step"] > after) & (files_of(records["id"], table.bits) == part)
                    records = records if kept.all() else records.compress(kept)
                    stored = encode(to_float32(records["weights"], file.dtype), dtype, table.name)
                    parts.append(Rows(records["id"].copy(), records["step"].copy(), stored))
        return Rows.newest(parts)
