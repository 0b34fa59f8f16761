"""What the readers of all formats have in common."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence

import numpy as np

from ...config.data import DataConfig
from ...errors import InputError
from ..columns import Column
from ..records import Records, describe_fault


def too_many_bad_rows(fault: str, count: int, most: int) -> InputError:
    """Return the error for the bad row that goes over `data.max_bad_rows`, which is `most`."""
    if not most:
        return InputError(fault)
    return InputError(f"{fault} That makes {count:,} bad rows, and data.max_bad_rows is {most:,}.")


class Source(ABC):
    """Reads one file, in one pass. What it reports about the rows is complete only once the pass has ended."""

    kind: str
    unit = "row"
    """What the row numbers of its records count: rows, or lines."""

    def __init__(self, path: str, data: DataConfig) -> None:
        self.path, self._data = path, data
        self.bad_rows, self.last_fault = 0, ""
        """How many rows could not be split into cells and were left out, and the message for the last."""

    @abstractmethod
    def names(self) -> list[str]:
        """Return the names of all of the file's columns."""

    @abstractmethod
    def read(self, columns: Sequence[Column]) -> Iterator[Records]:
        """Yield these columns of the rows, in chunks. A column that is optional or in the path may be left out."""

    def integer_fields(self) -> dict[str, bool]:
        """Return the text columns that hold only integers, each with whether words such as NA mark its gaps."""
        return {}

    def absent_fields(self) -> list[str]:
        """Return the columns that were read as nulls, since no row has them."""
        return []

    def _fault(self, row: int, column: str | None, problem: str) -> str:
        return describe_fault(self.path, f"{self.unit} {row}", column, problem)

    def _reject(self, row: int, column: str | None, problem: str) -> None:
        """Count a bad row, and raise InputError if that makes more than `data.max_bad_rows`."""
        self.bad_rows, self.last_fault = self.bad_rows + 1, self._fault(row, column, problem)
        if self.bad_rows > self._data.max_bad_rows:
            raise too_many_bad_rows(self.last_fault, self.bad_rows, self._data.max_bad_rows)

    def _reject_once(self, rows: np.ndarray, good: np.ndarray, column: str, at: int, problem: str) -> None:
        """Reject the row at position `at` and clear it in `good`. A row counts once, however many cells are bad."""
        if good[at]:
            good[at] = False
            self._reject(rows[at], column, problem)
