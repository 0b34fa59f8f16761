"""JSON Lines: an object on each line."""

import functools
import itertools
import json
import re
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from ...config.data import DataConfig
from ..columns import Column
from ..read_errors import reading
from ..records import Records
from . import streams
from .cells import SHORT_INTEGER
from .json_values import DECODER, JsonObjects, Object, as_cells, leaf_names
from .source import Source

_PARTS = 8  # Of a chunk, so that Python's objects stay in the processor's cache.
_NEW_ROWS = 1024


class JsonLines(Source):
    """Reads a JSON Lines file. A nested value is a column with a dotted name."""

    kind, unit = "JSON Lines", "line"

    def __init__(self, path: str, data: DataConfig) -> None:
        super().__init__(path, data)
        self._absent: set[str] = set()
        self._integers: dict[str, bool] = {}

    def names(self, chunks: int = 1) -> list[str]:
        """Return the names of the columns that occur in the file's first `chunks` chunks."""
        parts = (part for _, part in JsonLines(self.path, self._data)._objects())
        objects = list(itertools.chain.from_iterable(itertools.islice(parts, _PARTS)))
        known = set(itertools.chain.from_iterable(objects))
        for part in itertools.islice(parts, (chunks - 1) * _PARTS):
            new = [one for one in part if not known.issuperset(one)][:_NEW_ROWS]  # Only these need be kept.
            objects += new
            known.update(itertools.chain.from_iterable(new))
        return leaf_names(objects)

    def absent_fields(self) -> list[str]:
        return sorted(self._absent)

    def integer_fields(self) -> dict[str, bool]:
        return {field: False for field, integers in self._integers.items() if integers and field not in self._absent}

    def read(self, columns: Sequence[Column]) -> Iterator[Records]:
        self._absent = {column.field for column in columns}
        for lines, rows in self._objects():
            objects, good, arrays = JsonObjects(rows), np.ones(len(rows), bool), {}
            for column in columns:
                if (values := objects.values(column)) is None:
                    values = [None] * len(rows)
                else:
                    self._absent.discard(column.field)
                if column.role == "raw":
                    arrays[column.field] = self._raw(column, values)
                else:
                    reject = functools.partial(self._reject_once, lines, good, column.name)
                    arrays[column.field] = as_cells(column, values, self._data.separator_of(column.name), reject)
            yield Records(self.path, lines, arrays, self.unit).filter(good)

    def _objects(self) -> Iterator[tuple[np.ndarray, list[Object]]]:
        """Yield some objects at a time, with the number of each one's line."""
        first = 1
        with reading(self.path, self.kind), streams.open_lines(self.path, self._data.encoding) as stream:
            while text := stream.chunk(streams.CHUNK_CHARACTERS // _PARTS):
                numbers, objects = [], []
                for number, line in enumerate(text.split("\n"), first):
                    if line.strip() and (value := self._parse(number, line)) is not None:
                        numbers.append(number)
                        objects.append(value)
                first += text.count("\n")
                yield np.array(numbers, np.int64), objects
            stream.warn_of_a_guess()

    def _parse(self, number: int, line: str) -> Object | None:
        try:
            if type(value := DECODER.decode(line.lstrip("\ufeff"))) is not dict:
                raise ValueError("another kind of value")
        except (ValueError, RecursionError) as error:
            problem = f"{line.strip()!r:.60} is not a JSON object ({getattr(error, 'msg', error)})"
            self._reject(number, None, f"{problem}. Put one whole object on each line")
            return None
        return value

    def _raw(self, column: Column, values: list[Any]) -> pa.Array:
        """Return the values as text, and note whether they are all integers."""
        texts = [value if value is None or type(value) is str else json.dumps(value) for value in values]
        integers = all(re.fullmatch(SHORT_INTEGER, text) for text in texts if text is not None)
        self._integers[column.field] = self._integers.get(column.field, True) and integers
        # Half of a surrogate pair is no letter, so it stays as JSON spelled it.
        return pa.array([text and text.encode(errors="backslashreplace").decode() for text in texts], pa.string())
