"""Converts a column of Python objects to Arrow, also where Arrow's own inference fails or would change an id."""

import datetime
import decimal
import itertools
import numbers
import uuid
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from ..columns import unreadable_field
from ..decoding.objects import are_vectors
from ..formats.json_values import are_maps

ArrowColumn = tuple[pa.Field, pa.Array | pa.ChunkedArray]
CONVERSION_ERRORS = (pa.ArrowException, TypeError, ValueError, OverflowError)
_LISTS = (list, tuple, np.ndarray)
_WITH_ONE_SPELLING = (str, numbers.Real, decimal.Decimal, datetime.date, uuid.UUID)


def arrow_column(name: str, array: pa.Array | pa.ChunkedArray) -> ArrowColumn:
    return pa.field(name, array.type), array


def convert_cells(name: str, cells: Sequence[Any], first_row: int = 0) -> list[ArrowColumn]:
    """Return the Arrow columns for one column of Python objects.

    Cells of mixed types become text, since 7 and "7" are one id. A column of other objects becomes a placeholder, which
    is refused only if a model reads it. `first_row` is the first cell's row in the frame, for that refusal.
    """
    kinds = set(map(type, cells))
    if not all(issubclass(kind, (str, bytes, int, float, type(None), *_LISTS)) for kind in kinds) or _has_pairs(cells):
        cells = list(map(_builtin, cells))
        kinds = set(map(type, cells))
    if dict in kinds and kinds <= {dict, type(None)}:
        return _convert_dicts(name, cells, first_row)
    # Arrow would take a number beside dates for a date.
    if int not in kinds or not any(issubclass(kind, datetime.date) for kind in kinds):
        with suppress(*CONVERSION_ERRORS):
            return [arrow_column(name, pa.array(cells, from_pandas=True))]
    return [_convert_to_text(name, cells, first_row)]


def _is_missing(cell: Any) -> bool:
    return cell is None or cell is pd.NA or cell is pd.NaT or (isinstance(cell, float | np.floating) and cell != cell)


def _are_pairs(cell: Any) -> bool:
    """Return whether a cell is a list of (key, value), which is how Arrow gives pandas a map."""
    return type(cell) is list and len(cell) > 0 and all(type(item) is tuple and len(item) == 2 for item in cell)


def _has_pairs(cells: Sequence[Any]) -> bool:
    return _are_pairs(next((cell for cell in cells if type(cell) is list and cell), None))


def _builtin(cell: Any) -> Any:
    """Return a cell as None, a plain dict or a list, if it is like one of them."""
    if _is_missing(cell):
        return None
    if isinstance(cell, dict) or _are_pairs(cell):
        return {str(key): value for key, value in dict(cell).items()}
    if isinstance(cell, set | frozenset):
        return sorted(cell, key=str)  # A set's own order differs from one process to the next.
    is_array = hasattr(cell, "tolist") and not isinstance(cell, type | np.datetime64)  # A tensor, or a NumPy number.
    return cell.tolist() if is_array else cell


def _convert_dicts(name: str, cells: Sequence[dict[str, Any] | None], first_row: int) -> list[ArrowColumn]:
    """Return a struct, or a map from tags to weights. Dicts that may be either give a map, and `name.KEY` columns."""
    dicts = [cell for cell in cells if cell is not None]
    keys = list(dict.fromkeys(itertools.chain.from_iterable(dicts)))
    values = [value for one in dicts for value in one.values() if not _is_missing(value)]
    if all(isinstance(value, numbers.Real) for value in values):
        pairs = [cell and [(key, None if _is_missing(x) else float(x)) for key, x in cell.items()] for cell in cells]
        columns = [arrow_column(name, pa.array(pairs, pa.map_(pa.string(), pa.float64())))]
        if are_maps(dicts):
            return columns
    else:
        if are_vectors(dicts):  # A dense vector may leave out the fields that it has no use for.
            cells = [cell and {"size": None, "indices": None} | cell for cell in cells]
        with suppress(*CONVERSION_ERRORS):
            return [arrow_column(name, pa.array(cells, from_pandas=True))]
        columns = []
    for key in keys:
        columns += convert_cells(f"{name}.{key}", [cell.get(key) if cell else None for cell in cells], first_row)
    return columns


def _convert_to_text(name: str, cells: Sequence[Any], first_row: int) -> ArrowColumn:
    """Return a column of strings, or of lists of strings if any cell is a list."""
    texts: list[Any] = []
    for row, cell in enumerate(map(_builtin, cells), first_row):
        try:
            texts.append([_text(_builtin(item)) for item in cell] if isinstance(cell, _LISTS) else _text(cell))
        except (TypeError, UnicodeError):
            # Only the type is named, since the repr of an object may differ from one process to the next.
            problem = f"its {type(cell).__name__} cannot be read. Give a number or a string, or a list of them"
            return unreadable_field(name, problem, row), pa.nulls(len(cells))
    if not any(type(text) is list for text in texts):
        return arrow_column(name, pa.array(texts, pa.large_string()))
    lists = [[text] if type(text) is str else text for text in texts]
    return arrow_column(name, pa.array(lists, pa.large_list(pa.large_string())))


def _text(value: Any) -> str | None:
    """Return one value as a text file would have it. Raises TypeError if it has no such spelling."""
    if value is None:
        return None
    if isinstance(value, bytes):
        return value.decode()
    if isinstance(value, bool) or (isinstance(value, float) and abs(value) <= 2**53 and value.is_integer()):
        return str(int(value))
    if not isinstance(value, _WITH_ONE_SPELLING):
        raise TypeError
    return str(value).encode().decode()  # Half of a surrogate pair raises UnicodeError.
