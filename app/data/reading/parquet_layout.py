"""Finds the wanted columns in a Parquet file: a user's own, a converted copy, or one of a Delta table."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import pyarrow as pa
import pyarrow.parquet as pq

from ...filesystems import open_file
from ..columns import Column, ColumnNames, find_routes, follow
from ..formats.typed import open_parquet
from ..listing.listed import part_of
from ..read_errors import reading
from .conversion import ROW_FIELD

_ID_BYTES = 8


class ParquetLayout:
    """Finds columns in one Parquet file, and reads them. A column that the file lacks is left out."""

    def __init__(self, path: str, columns: Sequence[Column], converted: bool = False) -> None:
        self._path, self._part = path, part_of(path)
        with reading(path, "Parquet"), open_file(path) as file:
            parquet = pq.ParquetFile(file)
            self.footer, stored = parquet.metadata, parquet.schema_arrow
        schema = self._part.table.renamed(stored) if self._part else stored
        if converted:
            fields = {ROW_FIELD, *(column.field for column in columns)}
            self._routes: dict[str, tuple[str, ...]] = {name: (name,) for name in schema.names if name in fields}
        else:
            self._routes = find_routes(path, schema, [replace(column, optional=True) for column in columns])
        prefixes = (_prefix(stored, schema, route) for route in self._routes.values())
        self._names = list(dict.fromkeys(prefixes)) or stored.names[:1]
        self._constants = {}
        if self._part:
            keys, values = ColumnNames(path, self._part.partition), list(self._part.partition.values())
            self._constants = {x.field: values[at] for x in columns if (at := keys.find(x)) is not None}

    def __contains__(self, column: Column) -> bool:
        return column.field in self._routes or column.field in self._constants

    def read(self, numbers: Sequence[int], rows: int) -> Iterator[tuple[int, dict[str, pa.Array]]]:
        """Yield these row groups in pieces of at most `rows` rows: each piece's length, and its arrays by field."""
        with reading(self._path, "Parquet"), open_file(self._path) as file:
            parquet = open_parquet(file, self._path, self.footer)
            for stored in parquet.iter_batches(rows, list(numbers), self._names, use_threads=False):
                batch = self._renamed(stored)
                arrays = {field: follow(batch, route) for field, route in self._routes.items()}
                yield len(batch), arrays | {field: pa.repeat(x, len(batch)) for field, x in self._constants.items()}

    def row_bytes(self, numbers: Sequence[int]) -> float:
        """Estimate from the footer how many bytes a row of these row groups takes once it is read."""
        groups = list(map(self.footer.row_group, numbers))
        inside = tuple(f"{name}." for name in self._names)
        wanted = [
            i for i in range(self.footer.num_columns) if f"{self.footer.schema.column(i).path}.".startswith(inside)
        ]
        chunks = (group.column(i) for group in groups for i in wanted)
        size = sum(max(chunk.total_uncompressed_size, _ID_BYTES * chunk.num_values) for chunk in chunks)
        return size / max(sum(group.num_rows for group in groups), 1)

    def _renamed(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        if not self._part or self._part.table.mapping == "none":
            return batch
        schema = self._part.table.renamed(batch.schema)
        pairs = zip(batch.columns, schema.types, strict=True)
        return pa.record_batch([array if array.type == kind else array.view(kind) for array, kind in pairs], schema)


def _prefix(stored: pa.Schema, renamed: pa.Schema, route: tuple[str, ...]) -> str:
    """Return the stored name to ask the file for. Parquet reads a struct's field alone, but a list of structs whole."""
    names, kind, renamed_kind = [], pa.struct(stored), pa.struct(renamed)
    for name in route:
        if not pa.types.is_struct(kind) or (at := renamed_kind.get_field_index(name)) < 0:
            break
        names.append(kind.field(at).name)
        kind, renamed_kind = kind.field(at).type, renamed_kind.field(at).type
    return ".".join(names)
