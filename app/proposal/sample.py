"""Takes rows from all over the data, with every value as text, so that all formats get the same proposal."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ..config.data import DataConfig
from ..data.columns import Column, ColumnNames, normalised_name
from ..data.decoding.arrays import BadValueError, is_list, is_readable, is_text, is_time, map_elements, plain
from ..data.decoding.ids import spelled
from ..data.decoding.objects import expand_vectors, is_vector, is_weight_map, split_maps
from ..data.decoding.spelling import respell_ids
from ..data.formats.delimited import Delimited
from ..data.formats.json_lines import JsonLines
from ..data.formats.source import Source
from ..data.formats.streams import CHUNK_CHARACTERS
from ..data.listing.listed import folder_keys, folder_value
from ..data.reading.delta_source import open_listed
from ..data.records import Records
from ..errors import InputError

_FILES, _MOST_KEYS = 16, 4096
_SCANNED_BYTES = 2**29
_KEPT_BYTES, _KEPT_ROWS = 2**26, 2**17
_CRITEO = [*(f"I{k}" for k in range(1, 14)), *(f"C{k}" for k in range(1, 27))]


@dataclass(frozen=True)
class Sample:
    """Rows from all over the data, as text, column by column."""

    data: DataConfig
    """The data config, with the label as the files spell it, and names for the columns of headerless text."""
    columns: dict[str, list[pa.Array]]
    """Each column's sampled values, in pieces of text or of lists of text."""
    unreadable: dict[str, str]
    """The columns that no config could use, each with the reason."""
    rows_at_least: int
    delimiter: str | None
    objects: dict[str, str]
    """The columns that held a `map`, of which the keys are kept, or a Spark `vector`."""


def take_sample(data: DataConfig, paths: Sequence[str]) -> Sample:
    """Sample the rows of a few files that are evenly spaced among `paths`, in bounded time and memory."""
    chosen = [paths[i] for i in np.unique(np.linspace(0, len(paths) - 1, _FILES).astype(int))]
    first = next((source for path in chosen if (source := open_listed(path, data, data.labels)).names()), None)
    if first is None:
        raise InputError(f"{paths[0]} has no rows. Give files with data.")
    if isinstance(first, Delimited) and not data.columns and (given := _names_for_headerless(first, data.labels[0])):
        data = replace(data, columns=given)
        first = open_listed(first.path, data, data.labels)
    sources = [open_listed(path, data, data.labels) for path in chosen]
    names_in = {source.path: _names_in(source, len(chosen)) for source in sources}
    # A column may be in some files only. A name that one file has twice is listed twice.
    names = list(names_in[first.path])
    for own in names_in.values():
        known = set(map(normalised_name, names))
        names += [name for name in own if normalised_name(name) not in known]
    data = replace(data, label=_as_spelled(data.labels, first, names))
    unreadable = {name: "several columns have this name" for name, count in Counter(names).items() if count > 1}
    unreadable |= {name: "it has no name, like the row numbers that pandas writes" for name in names if not name}
    wanted = [Column(name, "DATA", "raw", optional=True) for name in names if name not in unreadable]
    columns: dict[str, list[pa.Array]] = {column.name: [] for column in wanted}
    scanned, objects = 0, dict[str, str]()
    for source in sources:
        pieces, rows = _thinned(source, wanted, len(chosen))
        scanned += rows
        for records in pieces:
            for column in wanted:
                array = _array_of(records, column)
                if not (is_readable(array.type) or is_vector(array.type) or is_weight_map(array.type)):
                    unreadable[column.name] = f"its type, {str(array.type)!r:.80}, is not ids or numbers"
                    continue
                try:
                    array, kind = _without_objects(array)
                except BadValueError as error:
                    unreadable[column.name] = str(error).partition(". ")[0]
                    continue
                objects |= {column.name: kind} if kind else {}
                columns[column.name].append(map_elements(array, _text) if is_list(array.type) else _text(array))
    if not scanned:
        raise InputError(f"{paths[0]} has no rows. Give files with data.")
    readable = {name: pieces for name, pieces in columns.items() if name not in unreadable}
    delimiter = first.header.delimiter if isinstance(first, Delimited) and first.header else None
    return Sample(data, readable, unreadable, scanned * len(paths) // len(chosen), delimiter, objects)


def _names_in(source: Source, files: int) -> list[str]:
    if isinstance(source, JsonLines):
        names = source.names(max(1, _SCANNED_BYTES // files // CHUNK_CHARACTERS))
        if len(names) > _MOST_KEYS:
            raise InputError(
                f"{source.path} has {len(names):,} distinct keys, and `embank init` looks at up to {_MOST_KEYS:,}. "
                'Put keys that vary into one object, as in {"tags": {"a": 1}}, or write the config yourself.'
            )
    else:
        names = source.names()
    return [*names, *(key for key in folder_keys(source.path) if key not in names)]


def _without_objects(array: pa.Array) -> tuple[pa.Array, str | None]:
    """Return vectors as lists of numbers and maps as lists of their keys, and which of these the cells were."""
    ids, weights = split_maps(array)
    if weights is not None:
        return ids, "map"
    try:
        numbers = expand_vectors(array)
    except BadValueError:
        if is_vector(array.type):
            raise
        return array, None  # Text that holds other objects.
    return numbers, None if numbers is array else "vector"


def _as_spelled(labels: Sequence[str], source: Source, names: list[str]) -> list[str]:
    """Return the labels' names as the file spells them. Raises InputError for a label that it lacks."""
    known = ColumnNames(source.path, names)
    hint = " If it has no header, give --columns." if isinstance(source, Delimited) else ""
    places = [known.require(Column(label, "--label", "raw"), hint) for label in labels]
    return [names[at] for at in places if at is not None]


def _array_of(records: Records, column: Column) -> pa.Array:
    """Return a column of the records, or its value from a `key=value` folder if the file has no values for it."""
    value = folder_value(records.path, column)
    array = records[column] if column in records else pa.nulls(len(records), pa.string())
    return pa.repeat(value, len(records)) if value is not None and array.null_count == len(array) else array


def _names_for_headerless(source: Delimited, label: str) -> list[str]:
    """Return names for the columns of text that seems to have no header, or else an empty list.

    The columns are c0, c1 and so on. A label with any other name is the first column, as in Criteo's logs.
    """
    cells = source.names()
    if ColumnNames(source.path, cells).alike(Column(label, "--label", "raw")) or len(cells) < 2:
        return []
    names = [f"c{k}" for k in range(len(cells))]
    if label in names and any(re.fullmatch(r"-?[\d.]+", cell) for cell in cells):
        return names
    if cells[0].lower() in ("0", "1", "-1", "true", "false"):
        return [label, *(_CRITEO if len(cells) == len(_CRITEO) + 1 else names[1:])]
    return []


def _thinned(source: Source, columns: Sequence[Column], files: int) -> tuple[list[Records], int]:
    """Return the same share of each of a file's chunks, each as one stretch of rows, and how many rows were read."""
    kept: list[Records] = []
    share = 1.0
    rows = size = 0
    for records in source.read(columns):
        rows += len(records)
        size += sum(array.nbytes for array in records.arrays.values())
        kept.append(_first(records, share))
        while share * max(rows / _KEPT_ROWS, size / _KEPT_BYTES) * files > 1:
            kept = [_first(records, 0.5) for records in kept]
            share /= 2
        if size * files > _SCANNED_BYTES:
            break
    return [records for records in kept if len(records)], rows


def _first(records: Records, share: float) -> Records:
    """Return the first `share` of the records as a copy, so that the rest can be freed."""
    return records.filter(np.arange(len(records)) < share * len(records))


def _text(array: pa.Array) -> pa.Array:
    """Return a flat array of any readable type as text."""
    array = plain(array)
    if is_time(array.type):
        array = spelled(array)
    elif pa.types.is_floating(array.type):
        array = array.cast(pa.float64())
        whole = pc.and_(pc.equal(pc.floor(array), array), pc.less_equal(pc.abs(array), 2.0**53))
        array = pc.if_else(whole, array.cast(pa.int64(), safe=False).cast(pa.string()), array.cast(pa.string()))
    elif is_text(array.type) and array.type not in (pa.string(), pa.large_string()):
        array = respell_ids(array)
        array = pa.array(
            [value and _as_words(value) for value in array.cast(pa.large_binary()).to_pylist()], pa.string()
        )
    return array.cast(pa.large_string())


def _as_words(value: bytes) -> str:
    """Decode bytes as text. Other bytes become one hex word, in which nothing passes for a separator or a number."""
    text = value.decode(errors="surrogateescape")
    return text if text.isprintable() else f"x{value.hex()}"
