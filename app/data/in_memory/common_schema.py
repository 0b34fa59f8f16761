"""Gives one schema to tables whose types were inferred apart, as those of a Ray dataset's blocks are."""

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO

import pyarrow as pa

from ...errors import InputError, StorageError
from ...filesystems.failures import cause_of
from ..columns import is_unreadable, unreadable_field
from ..decoding.arrays import is_list, is_readable, map_elements
from .plain_types import plain_table


def with_common_schema(tables: Iterator[pa.Table], scratch: Path) -> Iterator[pa.Table]:
    """Yield an empty table and then the tables, in types that hold the values of all. They wait in `scratch`."""
    with tempfile.TemporaryFile(dir=scratch) as file:
        count, found = 0, dict[str, list[pa.Field]]()
        for table in map(plain_table, filter(len, tables)):
            _append(table, file, scratch)
            count += 1
            for field in table.schema:
                if field not in found.setdefault(field.name, []):
                    found[field.name].append(field)
        schema = pa.schema(map(_common_field, found.values()))
        yield schema.empty_table()
        file.seek(0)
        for table in (pa.ipc.open_stream(file).read_all() for _ in range(count)):
            yield pa.Table.from_arrays([_widened(table, field) for field in schema], schema=schema)


def _append(table: pa.Table, file: IO[bytes], scratch: Path) -> None:
    try:
        with pa.ipc.new_stream(file, table.schema) as writer:
            writer.write_table(table)
    except OSError as error:
        raise StorageError(f"Cannot write the frame to {scratch}: {cause_of(error)}. Free some space.") from None


def _common_field(fields: Sequence[pa.Field]) -> pa.Field:
    if unreadable := next(filter(is_unreadable, fields), None):
        return unreadable
    with suppress(pa.ArrowException):
        return pa.unify_schemas([pa.schema([field]) for field in fields], promote_options="permissive")[0]
    name, kinds = fields[0].name, [field.type for field in fields]
    if not all(map(is_readable, kinds)):
        return unreadable_field(name, f"it is {' and '.join(map(str, kinds))} in different blocks. Give it one type")
    return pa.field(name, pa.large_list(pa.large_string()) if any(map(is_list, kinds)) else pa.large_string())


def _widened(table: pa.Table, field: pa.Field) -> pa.Array:
    if field.name not in table.column_names or pa.types.is_null(field.type):
        return pa.nulls(len(table), field.type)
    array = table[field.name].combine_chunks()
    if is_list(field.type) and not is_list(array.type):
        array = map_elements(array, lambda values: values)
    try:
        return array.cast(field.type)
    except pa.ArrowException as error:
        raise InputError(
            f"The frame's column {field.name!r} is {array.type} in one block, which does not fit the {field.type} of "
            f"others ({error}). Give it one type."
        ) from None
