"""Finds Parquet files, checks their columns, and streams their row groups."""

import functools
import glob
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.dataset as ds
import pyarrow.parquet as pq

from app.data.ids import BadValueError
from app.errors import InputError, suggest

_READ_BUFFER_BYTES = 2**16


@dataclass(frozen=True)
class RowGroup:
    path: str
    number: int
    first_row: int
    rows: int


@dataclass(frozen=True)
class Column:
    """A column that the config asks for."""

    name: str
    key: str
    accepts: Callable[[pa.DataType], bool]
    expected: str


def find_row_groups(key: str, locations: Sequence[str], columns: Sequence[Column]) -> list[RowGroup]:
    """The row groups that hold rows, in file name order. Only footers are read."""
    groups = []
    for path in sorted({path for location in locations for path in _expand(key, location)}):
        with _reading(path):
            # One data set per file: files may differ in column order, nullability and integer width.
            (fragment,) = ds.dataset([path], schema=pa.schema([]), format="parquet").get_fragments()
            _check_columns(path, fragment.physical_schema, columns)
            first_row = 0
            for group in fragment.row_groups:
                groups.append(RowGroup(path, group.id, first_row, group.num_rows))
                first_row += group.num_rows
    if not any(group.rows for group in groups):
        raise InputError(f"{key} has no rows: {', '.join(locations)}. Point it at Parquet files with data.")
    return [group for group in groups if group.rows]


def _expand(key: str, location: str) -> list[str]:
    paths = []
    for match in [location] if os.path.exists(location) else glob.glob(location, recursive=True):
        if os.path.isdir(match):
            # Skips names that start with "." or "_", as Spark's markers and checksums do.
            with _reading(match):
                paths += ds.dataset(match, schema=pa.schema([]), format="parquet").files
        elif match == location or not os.path.basename(match).startswith("_"):
            paths.append(match)
    if not paths:
        raise InputError(f"{key}: there are no files at {location}. Check the path.")
    return paths


def _check_columns(path: str, schema: pa.Schema, columns: Sequence[Column]) -> None:
    for column in columns:
        matches = schema.get_all_field_indices(column.name)
        if not matches:
            raise InputError(
                f"{column.key}: {path} has no column {column.name!r}.{suggest(column.name, schema.names)} "
                f"Its columns are: {', '.join(schema.names)}."
            )
        if len(matches) > 1:
            raise InputError(f"{column.key}: {path} has several columns named {column.name!r}. Keep one.")
        if not column.accepts(kind := schema.field(matches[0]).type):
            raise InputError(
                f"{column.key}: column {column.name!r} of {path} has type {kind}. It must hold {column.expected}."
            )


@contextmanager
def _reading(path: str) -> Iterator[None]:
    try:
        yield
    except (OSError, pa.ArrowInvalid, pa.ArrowNotImplementedError) as error:
        reason = str(error).rpartition("': ")[2].strip()
        raise InputError(
            f"Cannot read {path} as Parquet: {reason} Replace the file, or leave it out with a glob."
        ) from None


@contextmanager
def blaming(path: str, first_row: int, column: str) -> Iterator[None]:
    """Gives a bad value its place. Rows count from 0, as in Arrow and pandas."""
    try:
        yield
    except BadValueError as error:
        raise InputError(f"{path}, row {first_row + error.index}, column {column!r}: {error}.") from None


class GroupReader:
    """Decodes row groups piece by piece, so that a huge one costs no more memory than a small one."""

    def __init__(self, columns: Sequence[Column]) -> None:
        self._names = list(dict.fromkeys(column.name for column in columns))
        self._footer = functools.lru_cache(maxsize=32)(pq.read_metadata)

    def pieces(self, group: RowGroup, rows: int) -> Iterator[tuple[int, pa.RecordBatch]]:
        """At most `rows` rows at a time, each piece with the number of its first row in the file."""
        at = group.first_row
        with (
            _reading(group.path),
            pq.ParquetFile(
                group.path,
                metadata=self._footer(group.path),
                buffer_size=_READ_BUFFER_BYTES,
                pre_buffer=False,
                page_checksum_verification=True,
            ) as file,
        ):
            if group.number < file.num_row_groups and file.metadata.row_group(group.number).num_rows == group.rows:
                for piece in file.iter_batches(rows, [group.number], self._names, use_threads=False):
                    yield at, piece
                    at += piece.num_rows
        if at != group.first_row + group.rows:
            raise InputError(f"{group.path} changed after the run began. Leave data files as they are.")
