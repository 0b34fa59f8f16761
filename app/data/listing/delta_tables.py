"""What a Delta table's log says about the table and each of its files. Workers get it without the library."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple
from urllib.parse import unquote

import numpy as np
import pyarrow as pa

from ...errors import InputError
from ...text.uris import is_uri, without_credentials

_LISTS = {pa.ListType: pa.list_, pa.LargeListType: pa.large_list}


class TableVersion(NamedTuple):
    """Names one version of one table. Checkpoints store it."""

    root: str
    """The table's location, without credentials."""
    id: str
    """The table's id, which stays the same when the table moves."""
    number: int

    def __str__(self) -> str:
        return f"version {self.number} of the Delta table {self.root}"

    def is_at(self, root: str) -> bool:
        """Return whether the table's folder is `root`, apart from credentials and percent-encoding."""
        return unquote(self.root) == unquote(without_credentials(root).rstrip("/"))

    @property
    def has_moved(self) -> bool:
        """Whether a local table is gone from `root`. False for a remote table, which `root` alone may not reach."""
        return not (is_uri(self.root) or os.path.exists(self.root))

    def lost(self, cause: str) -> InputError:
        """Return the error for this version when it can no longer be read."""
        return InputError(
            f"Cannot read {self}, which was probably vacuumed: {cause}. A run keeps to the version that it began on. "
            "Restore the files, or set another run.dir, with run.warm_start if it is to keep this model."
        )


Versions = Mapping[str, Sequence[Sequence[Any]]]
"""The `TableVersion`s that each setting, such as `data.eval`, led to when a run began. JSON stores each as a list."""


def versions_for(key: str, versions: Versions) -> list[TableVersion]:
    """Return the table versions that were recorded for the setting `key`."""
    return list(map(TableVersion._make, versions.get(key, [])))


@dataclass(frozen=True)
class VersionedTable:
    """One version of a Delta table, with its schema."""

    version: TableVersion
    schema: pa.Schema
    mapping: str
    """How a file's columns are matched to the schema's: "none", or under column mapping by "name" or "id"."""

    def renamed(self, stored: pa.Schema) -> pa.Schema:
        """Return a file's schema, with the names that its columns and their fields have in this version."""
        return pa.schema(self._renamed(pa.struct(stored), pa.struct(self.schema))) if self.mapping != "none" else stored

    def _renamed(self, stored: pa.DataType, declared: pa.DataType) -> pa.DataType:
        if type(stored) in _LISTS and type(declared) in _LISTS:
            return _LISTS[type(stored)](self._renamed(stored.value_type, declared.value_type))
        if not (pa.types.is_struct(stored) and pa.types.is_struct(declared)):
            return stored
        by_id = self.mapping == "id"
        key = b"delta.columnMapping.id" if by_id else b"delta.columnMapping.physicalName"
        known = {(field.metadata or {}).get(key, field.name.encode()): field for field in declared}
        fields = []
        for field in stored:
            match = known.get((field.metadata or {}).get(b"PARQUET:field_id") if by_id else field.name.encode())
            if match is None:  # A later column may have taken its name.
                fields.append((f"{field.name} (dropped)", field.type))
            else:
                fields.append((match.name, self._renamed(field.type, match.type)))
        return pa.struct(fields)


@dataclass(frozen=True)
class TablePart:
    """What a Delta table's log says about one of its Parquet files."""

    table: VersionedTable
    partition: dict[str, pa.Scalar]
    deleted: np.ndarray
    """The numbers of the rows that its deletion vector removes, ascending."""
