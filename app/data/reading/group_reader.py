"""Streams the rows of a row group, and refuses a file that has changed."""

import functools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import pyarrow as pa

from ...errors import InputError
from ...text.uris import is_uri, join
from ..columns import Column
from ..decoding.arrays import map_elements
from ..decoding.numbers import missing_to_null
from ..listing.listed import explaining_vacuum, folder_value
from ..records import Records
from .conversion import ROW_FIELD
from .groups import RowGroup
from .parquet_layout import ParquetLayout

PIECE_ROWS = 4096
_HEAD_PIECE_BYTES = 8 * 2**20
_REMOTE_CHECK_PIECES = 64  # A look at a remote file is a round trip.


class GroupReader:
    """Reads these columns of row groups that `open_files` found."""

    def __init__(self, columns: Sequence[Column]) -> None:
        self._columns = columns
        self._layout = functools.lru_cache(maxsize=32)(lambda path, converted: ParquetLayout(path, columns, converted))

    def pieces(self, group: RowGroup, rows: int = PIECE_ROWS) -> Iterator[Records]:
        """Yield the rows that the group reads, at most `rows` at a time. Raises InputError if its file has changed."""
        every, at = _REMOTE_CHECK_PIECES if is_uri(group.path) else 1, 0
        with _blaming_changes(group):
            layout, numbers = self._locate(group)
            for piece, (count, arrays) in enumerate(layout.read(numbers, rows)):
                # After the read, so that what passes was read before any change.
                if piece % every == 0 or at + count == group.stored_rows:
                    _refuse_if_changed(group)
                records = self._records(group, arrays, at, count).filter(group.reads(at, at + count))
                at += count
                if len(records):
                    yield records
            if at != group.stored_rows:
                raise _changed(_stored_path(group))

    def head(self, group: RowGroup, rows: int) -> Iterator[Records]:
        """Yield the group's first `rows` rows, in pieces of a few MiB however long the rows are."""
        with _blaming_changes(group):
            layout, numbers = self._locate(group)
        fitting = max(int(_HEAD_PIECE_BYTES / max(layout.row_bytes(numbers), 1)), 1)
        pieces = self.pieces(group, min(rows, fitting, PIECE_ROWS))
        while rows > 0 and (records := next(pieces, None)):
            yield records.slice(0, rows)
            rows -= len(records)

    def _locate(self, group: RowGroup) -> tuple[ParquetLayout, range]:
        """Return the layout of the Parquet file that holds the group, and the numbers of its row groups that do."""
        layout = self._layout(_stored_path(group), group.copy is not None)
        every = range(layout.footer.num_row_groups)
        numbers = every if group.copy else every[group.number : group.number + 1]
        if sum(layout.footer.row_group(number).num_rows for number in numbers) != group.stored_rows:
            raise _changed(_stored_path(group))
        return layout, numbers

    def _records(self, group: RowGroup, arrays: dict[str, pa.Array], at: int, count: int) -> Records:
        """Return arrays as records, filling in the columns that the file lacks from its path, or with nulls."""
        rows = arrays.pop(ROW_FIELD).to_numpy() if group.copy else np.arange(count) + group.first_row + at
        integers, absent = (group.copy.integer_fields, group.copy.absent_fields) if group.copy else ({}, [])
        for column in self._columns:
            if column.field not in arrays or column.field in absent:
                if (value := folder_value(group.path, column)) is not None:
                    arrays[column.field] = pa.repeat(value, count)
                elif column.optional:
                    arrays.pop(column.field, None)
                elif column.field not in arrays:
                    arrays[column.field] = pa.nulls(count)
            elif column.role == "ids" and integers.get(column.field):
                arrays[column.field] = map_elements(arrays[column.field], missing_to_null)
        return Records(group.path, rows, arrays, group.copy.unit if group.copy else "row")


def _stored_path(group: RowGroup) -> str:
    return join(group.copy.folder, group.copy.parts[group.number].name) if group.copy else group.path


def _changed(path: str) -> InputError:
    return InputError(f"{path} changed after the run began. Put it back, and leave data files as they are.")


def _refuse_if_changed(group: RowGroup) -> None:
    if group.signature and not group.signature.matches(group.path):
        raise _changed(group.path)


@contextmanager
def _blaming_changes(group: RowGroup) -> Iterator[None]:
    """Replace an InputError in the block with one that says that the group's file has changed, if it has.

    A file that was replaced or removed may fail in any way.
    """
    with explaining_vacuum(group.path):
        try:
            yield
        except InputError:
            _refuse_if_changed(group)
            raise
