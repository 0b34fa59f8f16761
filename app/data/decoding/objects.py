"""Cells that are objects: Spark ML's vectors, and maps from tags to weights. They may be typed, or text."""

import ast
import itertools
import json
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ...config.data import MAX_VECTOR
from ..batch import offsets_of
from .arrays import (
    BadValueError,
    flatten,
    is_list,
    is_readable,
    nest,
    nulls_of,
    plain,
    rows_of,
    text_buffer,
    unwrapped,
)

_VECTOR = pa.struct(
    {"type": pa.int64(), "size": pa.int64(), "indices": pa.list_(pa.int64()), "values": pa.list_(pa.float64())}
)
_SPARSE, _DENSE = 0, 1
_OBJECT = r"""^(\{\s*["'}]|\[\(.*\)\]$)"""  # As JSON and Python print a dict, and pandas a map.
_NO_VECTOR = "it is not a whole Spark vector. Write it again, or save it as a list of numbers"


def has_vector_fields(names: Iterable[str]) -> bool:
    """Return whether an object with these keys is a Spark vector.

    Spark's JSON leaves out `size` and `indices`, which a dense vector has no use for.
    """
    return {"type", "values"} <= set(names) <= set(_VECTOR.names)


def are_vectors(objects: Sequence[dict[str, Any]]) -> bool:
    """Return whether objects are Spark vectors, and not something else that has a `type` and `values`."""
    keys = set(itertools.chain.from_iterable(objects))
    return has_vector_fields(keys) and ("indices" in keys or all(str(x.get("type")) == str(_DENSE) for x in objects))


def is_dense_vector(kind: pa.DataType) -> bool:
    """Return whether a type is that of Spark vectors which were read from JSON, and were all dense."""
    return pa.types.is_struct(kind := unwrapped(kind)) and has_vector_fields(kind.names) and "indices" not in kind.names


def is_vector(kind: pa.DataType) -> bool:
    """Return whether this is the struct in which Spark stores an ML vector."""
    return pa.types.is_struct(kind := unwrapped(kind)) and sorted(kind.names) == sorted(_VECTOR.names)


def is_weight_map(kind: pa.DataType) -> bool:
    """Return whether this is a map that can be read as ids with their weights."""
    if not pa.types.is_map(kind := unwrapped(kind)):
        return False
    return all(is_readable(part) and not is_list(part) for part in (kind.key_type, kind.item_type))


def numbers_by_key(value: Any) -> dict[str, float | None] | None:
    """Return a parsed object's weights, or None if it holds anything else."""
    with suppress(TypeError, ValueError, OverflowError):
        return {str(key): None if x is None else float(x) for key, x in dict(value).items()}
    return None


def expand_vectors(array: pa.Array) -> pa.Array:
    """Return the column with each Spark vector, dense or sparse, as a list of all its numbers."""
    if is_vector(array.type):
        return _dense(plain(array))
    if not (objects := _parsed(array)):
        return array
    vectors = {}
    for row, value in objects.items():
        try:
            fields = {name: np.array(value[name], float).tolist() for name in value if value[name] is not None}
            vectors[row] = _dense(pa.array([fields], _VECTOR))[0].values.cast(pa.string()).to_pylist()
        except BadValueError as error:
            raise BadValueError(row, str(error)) from None
        except (TypeError, ValueError, OverflowError, pa.ArrowException):
            raise BadValueError(row, _NO_VECTOR) from None
    return _with_rows(array, vectors)


def _dense(vectors: pa.Array) -> pa.Array:
    """Return a column of Spark vector structs as lists of all their numbers."""
    kinds, sizes = (_or_minus_one(pc.struct_field(vectors, name)) for name in ("type", "size"))
    (placed, indices), (counts, values) = (flatten(pc.struct_field(vectors, name)) for name in ("indices", "values"))
    sparse = kinds == _SPARSE
    widths = np.where(sparse, sizes, counts)
    if (wrong := np.where(sparse, (placed != counts) | (sizes < 0), (kinds != _DENSE) & ~nulls_of(vectors))).any():
        raise BadValueError(int(wrong.argmax()), _NO_VECTOR)
    if widths.max(initial=0) > MAX_VECTOR:
        problem = f"it has {widths.max():,} numbers, and the most is {MAX_VECTOR:,}"
        raise BadValueError(int(widths.argmax()), f"{problem}. Use its `indices` as ids, with its `values` as weights")

    row_of_value = np.repeat(np.arange(len(counts)), counts)
    places = np.arange(len(values)) - offsets_of(counts)[row_of_value]
    places[sparse[row_of_value]] = _or_minus_one(indices)[np.repeat(sparse, placed)]
    if (outside := (places < 0) | (places >= widths[row_of_value])).any():
        raise BadValueError(int(row_of_value[outside.argmax()]), _NO_VECTOR)
    numbers = np.zeros(widths.sum())
    numbers[offsets_of(widths)[row_of_value] + places] = values.to_numpy(zero_copy_only=False)
    return nest(widths, pa.array(numbers, from_pandas=True), vectors)


def _or_minus_one(integers: pa.Array) -> np.ndarray:
    """Return the integers with -1 for a null. Arrow infers the null type for a field that no vector has used."""
    return (integers.cast(pa.int64()) if pa.types.is_null(integers.type) else integers).fill_null(-1).to_numpy()


def split_maps(array: pa.Array, in_text: bool = True) -> tuple[pa.Array, pa.Array | None]:
    """Return a column's ids, and their weights if any cell is a map. Beside maps, an id in a plain list weighs 1."""
    if is_weight_map(array.type):
        kind = (array := plain(array)).type
        lengths, pairs = flatten(array.cast(pa.list_(pa.struct([kind.key_field, kind.item_field]))))
        ids, weights = (nest(lengths, plain(part), array) for part in pairs.flatten())
        return ids, weights
    parsed = _parsed(array) if in_text else {}
    maps = {row: pairs for row, value in parsed.items() if (pairs := numbers_by_key(value)) is not None}
    if not maps:
        return array, None
    each = [list(maps[row].values()) if row in maps else [1.0] * n for row, n in enumerate(flatten(array)[0])]
    keys = {row: [key.encode(errors="backslashreplace").decode() for key in pairs] for row, pairs in maps.items()}
    return _with_rows(array, keys), pa.array(each, pa.large_list(pa.float64()))


def _parsed(array: pa.Array) -> dict[int, Any]:
    """Return, by row, the parsed value of each cell whose whole text is an object."""
    kind = unwrapped(array.type.value_type if is_list(array.type) else array.type)
    if kind not in (pa.string(), pa.large_string(), pa.string_view()):
        return {}
    if (stored := text_buffer(array)) and b"{" not in stored[1] and b"(" not in stored[1]:
        return {}
    lengths, text = flatten(array)
    if not any(pc.any(pc.starts_with(text, opening)).as_py() for opening in ("{", "[(")):
        return {}
    found = pc.indices_nonzero(pc.match_substring_regex(text, _OBJECT)).to_numpy()
    cells = zip(rows_of(lengths, found).tolist(), text.take(found).to_pylist(), strict=True)
    return {row: value for row, cell in cells if lengths[row] == 1 and (value := _parse(cell)) is not None}


def _parse(text: str) -> Any:
    with suppress(ValueError, RecursionError):
        return json.loads(text)
    with suppress(ValueError, TypeError, SyntaxError, MemoryError, RecursionError):
        return ast.literal_eval(text)
    return None


def _with_rows(text: pa.Array, replacements: dict[int, list[str]]) -> pa.Array:
    """Return a column of text as lists, with these rows replaced."""
    lengths, elements = flatten(text)
    lists = nest(lengths, elements.cast(pa.large_string()), text)
    order = np.arange(len(lists))
    order[list(replacements)] = len(lists) + np.arange(len(replacements))
    return pa.concat_arrays([lists, pa.array(list(replacements.values()), lists.type)]).take(order)
