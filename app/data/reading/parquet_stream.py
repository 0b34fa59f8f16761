"""Writes a stream of small tables as one Parquet file with large row groups."""

import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

_GROUP_ROWS = 2**20  # Arrow would cut a longer one in two.


def write_stream(sink: Path | pa.NativeFile, tables: Iterator[pa.Table], group_bytes: int, **options: Any) -> int:
    """Write tables as one Parquet file with row groups of about `group_bytes`, and return the number of rows.

    There must be at least one table. `options` go to `ParquetWriter`.
    """
    first = next(tables)
    written = 0
    with pq.ParquetWriter(sink, first.schema, **options) as writer:
        waiting: list[pa.Table] = []
        rows = size = 0
        for table in itertools.chain([first], tables):
            table_bytes = table.nbytes
            if waiting and (rows + len(table) > _GROUP_ROWS or size + table_bytes > group_bytes):
                writer.write_table(pa.concat_tables(waiting))
                waiting.clear()
                rows = size = 0
            waiting.append(table)
            rows += len(table)
            size += table_bytes
            written += len(table)
        writer.write_table(pa.concat_tables(waiting))
    return written
