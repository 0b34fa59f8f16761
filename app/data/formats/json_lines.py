"""JSON Lines. Numbers stay text until they are decoded, so that no id loses a digit and no type is guessed."""

import functools
import itertools
import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from app.config.data import DataConfig
from app.data.columns import Column, Names
from app.data.formats.cells import SHORT_INTEGER, Reject, to_lists
from app.data.formats.source import Source
from app.data.formats.streams import open_text, read_lines
from app.data.read_errors import reading
from app.data.records import Records

_PARTS = 8  # Of a chunk, so that Python's objects stay in the processor's cache.
_LISTS = pa.large_list(pa.large_string())
_DECODER = json.JSONDecoder(
    parse_int=str,
    parse_float=lambda text: text.removesuffix(".0"),
    parse_constant=lambda word: None if word == "NaN" else word,
)


class JsonLines(Source):
    kind = "JSON Lines"

    def __init__(self, path: str, data: DataConfig) -> None:
        super().__init__(path, data)
        self._absent: set[str] = set()
        self._integers: dict[str, bool] = {}

    def names(self) -> list[str]:
        """Those in the first rows."""
        chunks = itertools.islice(JsonLines(self.path, self._data)._objects(), _PARTS)
        routes = _routes([one for _, objects in chunks for one in objects])
        return [name for name, (_, is_leaf) in routes.items() if is_leaf]

    def absent_fields(self) -> list[str]:
        return sorted(self._absent)

    def integer_fields(self) -> dict[str, bool]:
        return {field: False for field, integers in self._integers.items() if integers and field not in self._absent}

    def read(self, columns: Sequence[Column]) -> Iterator[Records]:
        self._absent = {column.field for column in columns}
        for rows, objects in self._objects():
            routes = _routes(objects)
            names, found = Names(self.path, routes), [route for route, _ in routes.values()]
            good, arrays = np.ones(len(rows), bool), {}
            for column in columns:
                # Rows may spell a key in several ways. A key that is spelled exactly is taken alone.
                if spellings := [found[at] for at in names.alike(column)]:
                    self._absent.discard(column.field)
                values = _first_present(objects, spellings)
                reject = functools.partial(self._reject_once, rows, good, column.name)
                arrays[column.field] = self._array(column, values, reject)
            yield Records(self.path, rows, arrays).filter(good)

    def _objects(self) -> Iterator[tuple[np.ndarray, list[dict[str, Any]]]]:
        counter = itertools.count()
        with reading(self.path, self.kind), open_text(self.path) as stream:
            while text := read_lines(stream, self.path, 1 / _PARTS):
                rows, objects = [], []
                for line, row in zip(filter(str.strip, text.split("\n")), counter, strict=False):
                    try:
                        if type(value := _DECODER.decode(line.lstrip("\ufeff"))) is not dict:
                            raise ValueError("another kind of value")
                    except (ValueError, RecursionError) as error:
                        problem = f"{line.strip()!r:.60} is not a JSON object ({getattr(error, 'msg', error)})"
                        self._reject(row, None, f"{problem}. Put one whole object on each line")
                    else:
                        rows.append(row)
                        objects.append(value)
                yield np.array(rows, np.int64), objects

    def _array(self, column: Column, values: list[Any], reject: Reject) -> pa.Array:
        if column.role == "raw":
            texts = [value if value is None or type(value) is str else json.dumps(value) for value in values]
            integers = all(re.fullmatch(SHORT_INTEGER, text) for text in texts if text is not None)
            self._integers[column.field] = self._integers.get(column.field, True) and integers
            return pa.array([text and text.encode(errors="replace").decode() for text in texts], pa.string())
        with suppress(pa.ArrowTypeError, pa.ArrowInvalid, UnicodeError):
            return self._lists(values, reject)
        for at, value in enumerate(values):
            try:
                values[at] = list(map(_as_text, value)) if type(value) is list else _as_text(value)
            except (TypeError, UnicodeError):
                reject(at, f"it is {value!r:.60}. It must be a number or a string, or a list of them")
                values[at] = None
        return self._lists(values, reject)

    def _lists(self, values: list[Any], reject: Reject) -> pa.Array:
        if list not in (kinds := set(map(type, values))):
            return to_lists(pa.array(values, pa.string()), self._data.list_separator, reject)
        if kinds <= {list, type(None)}:
            return pa.array(values, _LISTS)
        singles = pa.array([None if type(value) is list else value for value in values], pa.string())
        lists = pa.array([value if type(value) is list else None for value in values], _LISTS)
        return pc.coalesce(to_lists(singles, self._data.list_separator, reject), lists)


def _as_text(value: Any) -> str | None:
    if type(value) in (list, dict):
        raise TypeError
    return str(int(value)) if type(value) is bool else value and value.encode().decode()


def _routes(objects: list[dict[str, Any]], depth: int = 8) -> dict[str, tuple[tuple[str, ...], bool]]:
    """By dotted name: the keys that lead to each value, and whether it is a leaf."""
    routes: dict[str, tuple[tuple[str, ...], bool]] = {}
    for key in dict.fromkeys(itertools.chain.from_iterable(objects)):
        example = next((value for one in objects if (value := one.get(key))), None)
        inner = {}
        if depth and type(example[0] if type(example) is list else example) is dict:
            values = (one.get(key) for one in objects)
            items = (item for value in values for item in (value if type(value) is list else [value]))
            inner = _routes([item for item in items if type(item) is dict], depth - 1)
        routes[key] = (key,), not inner
        routes |= {f"{key}.{name}": ((key, *route), leaf) for name, (route, leaf) in inner.items()}
    return routes


def _first_present(objects: list[dict[str, Any]], routes: list[tuple[str, ...]]) -> list[Any]:
    """Each object's value at the first of these routes that has one."""
    values = _follow(objects, routes[0]) if routes else [None] * len(objects)
    for route in routes[1:]:
        values = [y if x is None else x for x, y in zip(values, _follow(objects, route), strict=True)]
    return values


def _follow(values: list[Any], route: Sequence[str]) -> list[Any]:
    for key in route:
        values = [x.get(key) if type(x) is dict else _follow(x, [key]) if type(x) is list else None for x in values]
    return values
