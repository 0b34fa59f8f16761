"""One pass over one file of a Delta table, with the table's columns and without its deleted rows."""

from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa

from ...config.data import DataConfig
from ..columns import Column, find_routes
from ..formats.detect import open_source
from ..formats.source import Source
from ..formats.typed import Parquet
from ..listing.delta_tables import TablePart
from ..listing.listed import explaining_vacuum, part_of
from ..records import Records
from .parquet_layout import ParquetLayout

_ROWS = 8192


def open_listed(path: str, data: DataConfig, expected: Sequence[str]) -> Source:
    """Return a file's reader, like `open_source`, for a path from `list_files`, which may belong to a Delta table."""
    return DeltaSource(path, data, part) if (part := part_of(path)) else open_source(path, data, expected)


class DeltaSource(Parquet):
    """Reads one Parquet file of a Delta table."""

    def __init__(self, path: str, data: DataConfig, part: TablePart) -> None:
        super().__init__(path, data)
        self._part = part

    def schema(self) -> pa.Schema:
        return self._part.table.schema

    def read(self, columns: Sequence[Column]) -> Iterator[Records]:
        """Yield the rows that are not deleted. A column that the table gained after this file is left out."""
        find_routes(self._part.table.version.root, self.schema(), columns)
        with explaining_vacuum(self.path):
            layout, at = ParquetLayout(self.path, columns), 0
            for count, arrays in layout.read(range(layout.footer.num_row_groups), _ROWS):
                rows, at = np.arange(at, at + count), at + count
                records = Records(self.path, rows, arrays).filter(~np.isin(rows, self._part.deleted))
                if len(records):
                    yield records
