"""Rows of scores as lines of text: JSON Lines, or CSV whose ids a spreadsheet leaves as they are.

A spreadsheet rounds a long number, drops leading zeros, turns `3-4` into a date and runs `=1+1`, in quotes or not. It
takes a cell that begins with a tab for text. pandas and Arrow skip that tab before a number, and Embank before any id.
"""

import json
import math
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from ...errors import InputError

_MONTH = "(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
_CHANGED = "|".join(
    [
        r"^\s*[-=+@]",  # A formula.
        r"^[-+\s.,:/%()\p{Sc}]*\d[-+\s.,:/%()\p{Sc}\d]*([ap]m?)?$",  # A number, an amount, a date or a time.
        r"^\s*[\d.,]+e[-+]?\d+\s*$",
        rf"^\s*(\d+[-\s./]*{_MONTH}[-\s.,/\d]*|{_MONTH}[-\s./]*\d[-\s.,/\d]*)$",
        r"^(true|false)$",
    ]
)
# From 12 digits on, Excel shows a number as 1.23457E+11, and saves it so.
_SHORT_ID, _SHORT_NUMBER = r"^(0|[1-9]\d{0,10})$", r"^-?(0|[1-9]\d{0,10})(\.\d+)?$"


def header_line(names: list[str], delimiter: str) -> bytes:
    """Return the first line of a CSV or TSV file."""
    return delimited_lines(pa.table([[name] for name in names], names), delimiter, ())


def delimited_lines(table: pa.Table, delimiter: str, ids: Collection[str]) -> bytes:
    """Return a table's rows as CSV or TSV lines. In the columns named in `ids`, `1.10` and `-5` stay text too."""
    columns = []
    for name, column in zip(table.column_names, table.columns, strict=True):
        with _as_text(name):
            columns.append(_cells(column.combine_chunks(), name in ids))
    sink = pa.BufferOutputStream()
    options = csv.WriteOptions(include_header=False, delimiter=delimiter)
    csv.write_csv(pa.table(columns, table.column_names), sink, options)
    return sink.getvalue().to_pybytes()


def _cells(values: pa.Array, are_ids: bool) -> pa.Array:
    """Return a column as it is written, with a tab before each cell that a spreadsheet would change."""
    kind = values.type
    if pa.types.is_dictionary(kind):
        return _cells(values.dictionary_decode(), are_ids)
    if pa.types.is_floating(kind) and are_ids:  # As pandas stores integers that have a gap.
        numbers = values.cast(pa.float64())
        return _cells(pc.if_else(pc.is_nan(numbers), None, numbers).cast(pa.int64()), are_ids)
    if pa.types.is_floating(kind) or pa.types.is_boolean(kind):
        return values
    if pa.types.is_temporal(kind):
        return values.cast(pa.string())
    if pa.types.is_nested(kind) or isinstance(kind, pa.BaseExtensionType):
        cells = map(_plain, values.to_pylist())
        values = pa.array([x if x is None or isinstance(x, str) else _to_json(x) for x in cells], pa.string())
    text = values.cast(pa.string())
    safe = pc.match_substring_regex(text, _SHORT_ID if are_ids and not pa.types.is_integer(kind) else _SHORT_NUMBER)
    safe = pc.or_(safe, pc.starts_with(text, "\t"))
    changed = pc.and_not(pc.match_substring_regex(text, _CHANGED, ignore_case=True), safe)
    return pc.if_else(changed, pc.binary_join_element_wise("\t", text, ""), text)


def json_lines(table: pa.Table) -> bytes:
    """Return a table's rows as JSON Lines."""
    columns = {}
    for name in table.column_names:
        with _as_text(name):
            columns[name] = list(map(_plain, table[name].to_pylist()))
    rows = (dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True))
    return "".join(f"{_to_json(row)}\n" for row in rows).encode()


def _to_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _plain(value: Any) -> Any:
    """Return the value in the types that JSON has."""
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, bytes):
        return value.decode()
    return value if value is None or isinstance(value, int | str) else str(value)


@contextmanager
def _as_text(name: str) -> Iterator[None]:
    """Turn a failure to write the column `name` as text into an InputError."""
    try:
        yield
    except (pa.ArrowException, ValueError, OverflowError) as error:
        raise InputError(
            f"--keep: the column {name!r} cannot be written as text ({error}). Leave it out, or write Parquet."
        ) from None
