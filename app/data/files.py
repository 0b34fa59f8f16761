"""Finds files' row groups, and streams them."""

import functools
import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from app.config.data import DataConfig
from app.data.arrays import is_list, map_elements
from app.data.columns import Column, Names, find_routes, follow, partition
from app.data.conversion import ROW_FIELD, Copy, convert
from app.data.formats.detect import open_source
from app.data.formats.typed import Parquet, open_parquet
from app.data.groups import RowGroup
from app.data.numbers import MISSING
from app.data.read_errors import reading
from app.data.records import Records
from app.errors import InputError
from app.filesystems import open_file
from app.uris import join

PIECE_ROWS = 4096
_MOST_THREADS = 8


class Files(NamedTuple):
    groups: list[RowGroup]
    copies: dict[str, Copy]
    """By path."""


def open_files(key: str, paths: Sequence[str], columns: Sequence[Column], data: DataConfig, copies: str) -> Files:
    """The row groups that hold rows, in the files' order. Files that are not Parquet are converted into `copies`."""

    def groups_of(path: str) -> tuple[list[int], Copy | None]:
        source = open_source(path, data, [column.name for column in columns])
        if not isinstance(source, Parquet):
            copy = convert(source, columns, data, copies)
            return [part.rows for part in copy.parts], copy
        footer = _Layout(path, columns).footer
        return [footer.row_group(number).num_rows for number in range(footer.num_row_groups)], None

    files = Files([], {})
    pool = ThreadPoolExecutor(min(len(os.sched_getaffinity(0)), _MOST_THREADS), "convert")
    each = pool.map if len(paths) > 1 else map
    try:
        for path, (sizes, copy) in zip(paths, each(groups_of, paths), strict=True):
            firsts = np.cumsum([0, *sizes]).tolist()
            files.groups.extend(RowGroup(path, i, firsts[i], rows, copy=copy) for i, rows in enumerate(sizes) if rows)
            if copy:
                files.copies[path] = copy
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
    if not files.groups and not any(copy.bad_rows for copy in files.copies.values()):
        raise InputError(f"{key} has no rows: {', '.join(paths[:3])}. Point it at files with data.")
    # JSON leaves out a null, so a column is missing only if no file has it.
    for column in columns:
        if files.groups and all(group.copy and column.field in group.copy.absent_fields for group in files.groups):
            path = files.groups[0].path
            Names(path, open_source(path, data, []).names()).require(column)
    return files


class _Layout:
    """Where a Parquet file keeps each column."""

    def __init__(self, path: str, columns: Sequence[Column], converted: bool = False) -> None:
        with reading(path, "Parquet"), open_file(path) as file:
            parquet = pq.ParquetFile(file)
            self.footer, schema = parquet.metadata, parquet.schema_arrow
        if converted:
            fields = {ROW_FIELD, *(column.field for column in columns)}
            self.routes: dict[str, tuple[str, ...]] = {name: (name,) for name in schema.names if name in fields}
        else:
            self.routes = find_routes(path, schema, columns)
        self.names = list(dict.fromkeys(_prefix(schema, route) for route in self.routes.values())) or schema.names[:1]


def _prefix(schema: pa.Schema, route: tuple[str, ...]) -> str:
    """Parquet reads a struct's field alone, but a list of structs whole."""
    kind, depth = schema.field(route[0]).type, 1
    while depth < len(route) and not is_list(kind):
        kind, depth = kind.field(route[depth]).type, depth + 1
    return ".".join(route[:depth])


class GroupReader:
    def __init__(self, columns: Sequence[Column]) -> None:
        self._columns = columns
        self._layout = functools.lru_cache(maxsize=32)(lambda path, converted: _Layout(path, columns, converted))

    def pieces(self, group: RowGroup, rows: int = PIECE_ROWS) -> Iterator[Records]:
        """At most `rows` rows at a time."""
        copy, at = group.copy, 0
        stored = join(copy.folder, copy.parts[group.number].name) if copy else group.path
        layout = self._layout(stored, copy is not None)
        every = range(layout.footer.num_row_groups)
        numbers = list(every if copy else every[group.number : group.number + 1])
        if sum(layout.footer.row_group(number).num_rows for number in numbers) == group.stored_rows:
            with reading(stored, "Parquet"), open_file(stored) as file:
                parquet = open_parquet(file, stored, layout.footer)
                for batch in parquet.iter_batches(rows, numbers, layout.names, use_threads=False):
                    records = self._records(group, layout, batch, at)
                    records = records.filter(group.reads(at, at + batch.num_rows))
                    at += batch.num_rows
                    if len(records):
                        yield records
        if at != group.stored_rows:
            raise InputError(f"{stored} changed after the run began. Leave data files as they are.")

    def head(self, group: RowGroup, rows: int) -> Iterator[Records]:
        pieces = self.pieces(group, min(rows, PIECE_ROWS))
        while rows > 0 and (records := next(pieces, None)):
            yield records.slice(0, rows)
            rows -= len(records)

    def _records(self, group: RowGroup, layout: _Layout, batch: pa.RecordBatch, at: int) -> Records:
        arrays = {field: follow(batch, route) for field, route in layout.routes.items()}
        rows = arrays.pop(ROW_FIELD).to_numpy() if group.copy else np.arange(batch.num_rows) + group.first_row + at
        integers, absent = (group.copy.integer_fields, group.copy.absent_fields) if group.copy else ({}, [])
        for column in self._columns:
            if column.field not in arrays or column.field in absent:
                if (value := partition(group.path, column)) is not None:
                    arrays[column.field] = pa.repeat(value, batch.num_rows)
                elif column.optional:
                    arrays.pop(column.field, None)
            elif column.role == "ids" and integers.get(column.field):
                arrays[column.field] = map_elements(arrays[column.field], _without_gaps)
        return Records(group.path, rows, arrays, group.copy.unit if group.copy else "row")


def _without_gaps(text: pa.Array) -> pa.Array:
    return pc.if_else(pc.is_in(text, pa.array(MISSING, text.type)), None, text)
