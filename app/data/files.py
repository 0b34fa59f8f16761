"""Checks Parquet files' columns, and streams their row groups."""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.dataset as ds
import pyarrow.parquet as pq

from app.data.discovery import reading
from app.data.ids import BadValueError
from app.errors import InputError, suggest
from app.filesystems import locate, open_file
from app.uris import is_uri

_LOCAL_BUFFER_BYTES, _REMOTE_BUFFER_BYTES = 2**16, 2**22  # For each column. A remote read is a round trip.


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


def find_row_groups(key: str, paths: Sequence[str], columns: Sequence[Column]) -> list[RowGroup]:
    """The row groups that hold rows, in the files' order. Only footers are read."""
    groups = []
    for path in paths:
        with reading(path):
            # One fragment at a time: files may differ in column order, nullability and integer width.
            filesystem, inner_path = locate(path)
            fragment = ds.ParquetFileFormat().make_fragment(inner_path, filesystem)
            _check_columns(path, fragment.physical_schema, columns)
            first_row = 0
            for group in fragment.row_groups:
                groups.append(RowGroup(path, group.id, first_row, group.num_rows))
                first_row += group.num_rows
    if not any(group.rows for group in groups):
        raise InputError(f"{key} has no rows: {', '.join(paths[:3])}. Point it at Parquet files with data.")
    return [group for group in groups if group.rows]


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
def blaming(path: str, first_row: int, column: str) -> Iterator[None]:
    """Gives a bad value its place. Rows count from 0, as in Arrow and pandas."""
    try:
        yield
    except BadValueError as error:
        raise InputError(f"{path}, row {first_row + error.index}, column {column!r}: {error}.") from None


def _read_footer(path: str) -> pq.FileMetaData:
    with open_file(path) as source:
        return pq.read_metadata(source)


class GroupReader:
    """Decodes row groups piece by piece, so that a huge one costs no more memory than a small one."""

    def __init__(self, columns: Sequence[Column]) -> None:
        self._names = list(dict.fromkeys(column.name for column in columns))
        self._footer = functools.lru_cache(maxsize=32)(_read_footer)

    def pieces(self, group: RowGroup, rows: int) -> Iterator[tuple[int, pa.RecordBatch]]:
        """At most `rows` rows at a time, each piece with the number of its first row in the file."""
        at = group.first_row
        with (
            reading(group.path),
            open_file(group.path) as source,
            pq.ParquetFile(
                source,
                metadata=self._footer(group.path),
                buffer_size=_REMOTE_BUFFER_BYTES if is_uri(group.path) else _LOCAL_BUFFER_BYTES,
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
