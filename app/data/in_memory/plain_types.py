"""Gives the same values the same Arrow type, whichever library stored them, and one that Parquet can hold."""

import functools

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from ..columns import is_unreadable, unreadable_field
from ..decoding.arrays import is_list, map_elements, plain

_LARGE = {pa.string(): pa.large_string(), pa.binary(): pa.large_binary()}


def plain_table(table: pa.Table) -> pa.Table:
    """Return the table without dictionaries, views, extension types and metadata, and with 64-bit offsets.

    A column that Parquet cannot hold becomes a placeholder, which is refused only if a model reads it.
    """
    fields, arrays = [], []
    for field, column in zip(table.schema, table.columns, strict=True):
        if (kind := _plain_type(field.type)) is None:
            problem = f"its type {field.type} cannot be read. Give numbers or strings, or lists of them"
            fields.append(unreadable_field(field.name, problem))
            arrays.append(pa.nulls(len(table)))
        else:
            fields.append(field if is_unreadable(field) else pa.field(field.name, kind))
            arrays.append(pa.chunked_array([_plain_array(chunk) for chunk in column.chunks if len(chunk)], kind))
    return pa.Table.from_arrays(arrays, schema=pa.schema(fields))


def _plain_type(kind: pa.DataType) -> pa.DataType | None:
    """Return the type that `_plain_array` makes of this one, or None if Parquet cannot hold it."""
    try:
        kind = _plain_array(pa.nulls(0, kind)).type
    except pa.ArrowException:
        return None
    return kind if _fits_parquet(kind) else None


@functools.cache
def _fits_parquet(kind: pa.DataType) -> bool:
    try:
        pq.write_table(pa.table({"column": pa.nulls(1, kind)}), pa.MockOutputStream())
    except pa.ArrowException:
        return False
    return True


def _plain_array(array: pa.Array) -> pa.Array:
    array = plain(pc.run_end_decode(array) if pa.types.is_run_end_encoded(array.type) else array)
    kind = array.type
    if is_list(kind):
        return map_elements(array, _plain_array)
    if pa.types.is_struct(kind) and kind.num_fields:
        return pa.StructArray.from_arrays(list(map(_plain_array, array.flatten())), kind.names, mask=array.is_null())
    if pa.types.is_map(kind):
        return array.cast(pa.map_(*(_plain_array(pa.nulls(0, x)).type for x in (kind.key_type, kind.item_type))))
    return array.cast(_LARGE.get(kind, kind))
