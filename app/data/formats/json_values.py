"""JSON objects as records. Numbers stay text until they are decoded, so no id loses a digit and no type is guessed."""

import itertools
import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from ..columns import Column, normalised_name
from ..decoding.objects import are_vectors, has_vector_fields, numbers_by_key
from .cells import Reject, to_lists

Object = dict[str, Any]
Route = tuple[str, ...]

DECODER = json.JSONDecoder(
    parse_int=str,
    parse_float=lambda text: text.removesuffix(".0"),
    parse_constant=lambda word: None if word == "NaN" else word,
)
_LISTS = pa.large_list(pa.large_string())
_DEEPEST = 8
_FEWEST_TAGS = 20


class JsonObjects:
    """Finds columns in rows that are JSON objects. A search costs the same however many other keys there are."""

    def __init__(self, objects: Sequence[Object]) -> None:
        self._objects = objects
        self._inner: dict[str, JsonObjects] = {}
        self._spellings: dict[str, list[str]] = defaultdict(list)
        for key in dict.fromkeys(itertools.chain.from_iterable(objects)):
            self._spellings[normalised_name(key)].append(key)

    def values(self, column: Column) -> list[Any] | None:
        """Return each row's value, or None if no row has the key. Rows may spell the key in several ways."""
        routes = list(self._routes(column.name))
        routes = [route for route in routes if ".".join(route) == column.name] or routes
        values = None
        for route in routes:
            if column.may_mean_whole_vector(route) and self._at(route[:-1]).are_vectors():
                route = route[:-1]
            found = _follow(self._objects, route)
            values = [y if x is None else x for x, y in zip(values, found, strict=True)] if values else found
        return values

    def are_vectors(self) -> bool:
        """Return whether the objects have the keys of a Spark vector."""
        return are_vectors(self._objects)

    def _routes(self, name: str) -> Iterator[Route]:
        """Yield each route that a dotted name may mean. A dot may be a part of a key, or lead into an object."""
        yield from ((key,) for key in self._spellings.get(normalised_name(name), []))
        for dot in (at for at, letter in enumerate(name) if letter == "."):
            for key in self._spellings.get(normalised_name(name[:dot]), []):
                yield from ((key, *route) for route in self._at((key,))._routes(name[dot + 1 :]))

    def _at(self, route: Route) -> "JsonObjects":
        if not route:
            return self
        if route[0] not in self._inner:
            self._inner[route[0]] = JsonObjects(list(_objects_in([one.get(route[0]) for one in self._objects])))
        return self._inner[route[0]]._at(route[1:])


def leaf_names(objects: Sequence[Object], depth: int = _DEEPEST) -> list[str]:
    """Return the dotted names of all values. A Spark vector is one value, and so is a map of tags to weights."""
    by_key: dict[str, list[Any]] = defaultdict(list)
    for key, value in itertools.chain.from_iterable(map(dict.items, objects)):
        by_key[key].append(value)
    names = []
    for key, values in by_key.items():
        inner = list(_objects_in(values)) if depth else []
        whole = not inner or are_vectors(inner) or are_maps(inner)
        names += [key] if whole else [f"{key}.{name}" for name in leaf_names(inner, depth - 1)] or [key]
    return names


def are_maps(objects: list[Object]) -> bool:
    """Return whether objects map tags to weights. A struct's rows have most of its keys, and a map's have few."""
    distinct = len(set(itertools.chain.from_iterable(objects)))
    sparse = distinct >= max(_FEWEST_TAGS, 4 * sum(map(len, objects)) / len(objects))
    return sparse and all(numbers_by_key(one) is not None for one in objects)


def _objects_in(values: list[Any]) -> Iterator[Object]:
    items = (item for value in values for item in (value if type(value) is list else [value]))
    return (item for item in items if type(item) is dict)


def _follow(values: Sequence[Any], route: Sequence[str]) -> list[Any]:
    for key in route:
        values = [x.get(key) if type(x) is dict else _follow(x, [key]) if type(x) is list else None for x in values]
    return list(values)


def as_cells(column: Column, values: list[Any], separator: str | None, reject: Reject) -> pa.Array:
    """Return the values as lists of text, as a CSV file's cells are read. A rejected value becomes null."""
    with suppress(pa.ArrowTypeError, pa.ArrowInvalid, UnicodeError):
        return _lists(values, separator, reject)
    for at, value in enumerate(values):
        try:
            values[at] = _as_cell(value, column)
        except (TypeError, UnicodeError):
            reject(at, f"it is {value!r:.60}. It must be a number or a string, or a list of them")
            values[at] = None
    return _lists(values, separator, reject)


def _as_cell(value: Any, column: Column) -> list[str | None] | str | None:
    """Return a value as text. A vector or a map becomes JSON, in a list so that no separator splits it."""
    if type(value) is dict and column.cell_rule > 1:
        is_readable = has_vector_fields(value) if column.role == "numbers" else numbers_by_key(value) is not None
        if is_readable:
            return [json.dumps(value)]
    return list(map(_as_text, value)) if type(value) is list else _as_text(value)


def _as_text(value: Any) -> str | None:
    if type(value) in (list, dict):
        raise TypeError
    return str(int(value)) if type(value) is bool else value and value.encode().decode()


def _lists(values: list[Any], separator: str | None, reject: Reject) -> pa.Array:
    if list not in (kinds := set(map(type, values))):
        return to_lists(pa.array(values, pa.string()), separator, reject)
    if kinds <= {list, type(None)}:
        return pa.array(values, _LISTS)
    singles = pa.array([None if type(value) is list else value for value in values], pa.string())
    lists = pa.array([value if type(value) is list else None for value in values], _LISTS)
    return pc.coalesce(to_lists(singles, separator, reject), lists)
