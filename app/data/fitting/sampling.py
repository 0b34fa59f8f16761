"""Takes the training rows that a run learns about its data from."""

from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

import numpy as np

from ..columns import Column
from ..decoding.arrays import by_row, flatten
from ..decoding.decoder import Decoder
from ..decoding.numbers import to_floats
from ..reading.files import GroupReader
from ..reading.groups import RowGroup
from ..records import BadRowError, Records

T = TypeVar("T")
_STRETCHES = 16


def sample(groups: Sequence[RowGroup], columns: Sequence[Column], most: int) -> Iterator[Records]:
    """Yield up to `most` rows, in evenly spaced stretches, whatever files and row groups they lie in."""
    total = sum(group.rows for group in groups)
    starts = np.arange(_STRETCHES) * total // _STRETCHES
    stops = np.minimum(starts + most // _STRETCHES, [*starts[1:], total])
    reader, first = GroupReader(columns), 0
    for group in groups:
        at, first = first, first + group.rows
        end = min(stops[starts < first].max(), first)
        pieces = reader.pieces(group)
        while at < end:
            records = next(pieces)
            numbers = np.arange(at, at + len(records))
            at += len(records)
            if (chosen := numbers < stops[np.searchsorted(starts, numbers, "right") - 1]).any():
                yield records.filter(chosen)


def despite_bad_rows(records: Records, column: Column, read: Callable[[Records, Column], T]) -> Iterator[T]:
    """Yield what `read` makes of the rows before the first bad one."""
    while len(records):
        try:
            yield read(records, column)
            return
        except BadRowError as error:
            records = records.slice(0, error.index) if error.index else records.slice(1, len(records) // 2)


def numbers_in(decoder: Decoder, records: Records, column: Column, precise: bool = False) -> np.ndarray:
    """Return all of a column's numbers, without the nulls."""
    lengths, elements = flatten(decoder.ids_and_weights(records, column)[0])
    with records.blaming(column), by_row(lengths):
        numbers = to_floats(elements, nullable=True, precise=precise)
    return numbers[~np.isnan(numbers)]
