"""Rows of a file in Arrow's form, which remember where they came from."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from ..errors import InputError
from .columns import Column
from .decoding.arrays import BadValueError, plain


class BadRowError(InputError):
    """A row has a value that cannot be decoded. The message names its file, row and column."""

    index: int
    """The row's position among the records that it was found in."""


def describe_fault(path: str, place: str, column: str | None, problem: str) -> str:
    """Return a message that begins with the place of a problem, as in `a.csv, line 7, column 'age'`."""
    return f"{path}, {place}" + ("" if column is None else f", column {column!r}") + f": {problem}."


@dataclass(frozen=True)
class Records:
    """Some rows of one file, as an Arrow array for each column, with their numbers in the file."""

    path: str
    rows: np.ndarray
    """Each row's number in the file."""
    arrays: dict[str, pa.Array]
    """The columns' arrays, by `Column.field`."""
    unit: str = "row"
    """What `rows` counts: rows from 0, or a text file's lines from 1."""

    def __len__(self) -> int:
        return len(self.rows)

    def __contains__(self, column: Column) -> bool:
        return column.field in self.arrays

    def __getitem__(self, column: Column) -> pa.Array:
        return self.arrays[column.field]

    def slice(self, start: int, stop: int | None = None) -> "Records":
        """Return a range of the rows, which keep their numbers in the file."""
        if start == 0 and (stop is None or stop >= len(self)):
            return self
        if start >= len(self):
            return replace(self, rows=self.rows[:0], arrays={})
        return replace(
            self, rows=self.rows[start:stop], arrays={name: x[start:stop] for name, x in self.arrays.items()}
        )

    def filter(self, kept: np.ndarray) -> "Records":
        if kept.all():
            return self
        return replace(
            self, rows=self.rows[kept], arrays={name: plain(x).filter(kept) for name, x in self.arrays.items()}
        )

    @contextmanager
    def blaming(self, column: Column) -> Iterator[None]:
        """Turn a BadValueError in the block into a BadRowError that names the file, the row and this column."""
        try:
            yield
        except BadValueError as error:
            place = f"{self.unit} {self.rows[error.index]}"
            fault = BadRowError(describe_fault(self.path, place, column.name, str(error)))
            fault.index = error.index
            raise fault from None
