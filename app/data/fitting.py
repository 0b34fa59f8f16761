"""Learns from a sample of the training data what decoding needs: vectors' widths, moments and buckets."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np

from app.config import Config
from app.config.data import MAX_VECTOR
from app.config.fitted import Fitted
from app.data.arrays import by_row, flatten
from app.data.columns import Column
from app.data.decode import Decoder
from app.data.files import GroupReader
from app.data.groups import RowGroup
from app.data.numbers import to_floats
from app.data.records import BadRowError, Records
from app.errors import InputError

T = TypeVar("T")
SAMPLE_ROWS, _SHAPE_ROWS = 2**20, 2**16
_STRETCHES = 16


def sample(groups: Sequence[RowGroup], columns: Sequence[Column], most: int) -> Iterator[Records]:
    """Evenly spaced stretches of the rows, whatever files and row groups they lie in."""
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


def fit_shapes(config: Config, groups: Sequence[RowGroup]) -> Fitted:
    """What decides whether a row is bad. So it goes by the majority, and passes over bad values."""
    if not groups:
        return config.fitted
    decoder = Decoder(config)
    lengths: dict[str, Counter[int]] = {}
    signs: Counter[str] = Counter()
    labels = [column for column in decoder.labels if config.data.threshold_of(column.name) is None]
    for records in sample(groups, [*labels, *decoder.dense], _SHAPE_ROWS):
        for column in decoder.dense:
            for counts in _despite_bad_rows(records, column, lambda *cell: flatten(decoder.lists(*cell))[0]):
                lengths.setdefault(column.name, Counter()).update(dict(enumerate(np.bincount(counts).tolist())))
        for column in labels:
            for numbers in _despite_bad_rows(records, column, lambda *cell: _elements(decoder, *cell)):
                signs[column.name] += int((numbers == -1).sum() - (numbers == 0).sum())
    widths = {name: max(counts, key=lambda width: counts[width] * bool(width)) for name, counts in lengths.items()}
    for name, width in widths.items():
        if width > MAX_VECTOR:
            raise InputError(f"data.dense: {name!r} has {width:,} numbers a row. The most is {MAX_VECTOR:,}.")
    vectors = {name: width for name, width in widths.items() if width > 1}
    signed = [name for name, balance in signs.items() if balance > 0]
    return replace(config.fitted, widths=vectors | config.fitted.widths, signed_labels=signed)


def _despite_bad_rows(records: Records, column: Column, read: Callable[[Records, Column], T]) -> Iterator[T]:
    """The rows before the first bad one."""
    while len(records):
        try:
            yield read(records, column)
            return
        except BadRowError as error:
            records = records.slice(0, error.index) if error.index else records.slice(1, len(records) // 2)


def _elements(decoder: Decoder, records: Records, column: Column) -> np.ndarray:
    lengths, elements = flatten(decoder.lists(records, column))
    with records.blaming(column), by_row(lengths):
        numbers = to_floats(elements, nullable=True)
    return numbers[~np.isnan(numbers)]


def fit_transforms(config: Config, groups: Sequence[RowGroup]) -> Fitted:
    """Adds to the config's fitted shapes. What it has fitted already stays."""
    decoder, fitted = Decoder(config), config.fitted
    scaled = {
        column: _Moments()
        for column in decoder.dense
        if "standardise" in config.data.transforms_of(column.name) and column.name not in fitted.moments
    }
    bucketed = [
        (feature.table_name, column)
        for feature, column in zip(config.features, decoder.ids, strict=True)
        if isinstance(feature.table.buckets, int) and feature.table_name not in fitted.boundaries
    ]
    values: dict[str, list[np.ndarray]] = {name: [] for name, _ in bucketed}
    columns = [*scaled, *(column for _, column in bucketed)]
    for records in sample(groups, columns, SAMPLE_ROWS) if columns else []:
        for column, moments in scaled.items():
            moments.add(decoder.numbers(records, column))
        for name, column in bucketed:
            values[name].append(_elements(decoder, records, column))
    boundaries = {
        name: _quantiles(np.concatenate(parts), config.tables[name].buckets) for name, parts in values.items()
    }
    return replace(
        fitted,
        moments=fitted.moments | {column.name: moments.result() for column, moments in scaled.items()},
        boundaries=fitted.boundaries | boundaries,
    )


def _quantiles(numbers: np.ndarray, buckets: Any) -> list[float]:
    """Each boundary is a value of the data. Ties leave fewer buckets."""
    ordered = np.sort(numbers)
    if not len(ordered) or ordered[0] == ordered[-1]:
        return []
    chosen = ordered[np.arange(1, buckets) * len(ordered) // buckets]
    # Where the least value fills several buckets, the next one begins the second.
    after_least = ordered[np.searchsorted(ordered, ordered[0], "right")]
    return np.unique(np.maximum(chosen, after_least)).tolist()


class _Moments:
    """Sums about each element's first value, so that a large mean does not swallow a small deviation."""

    def __init__(self) -> None:
        self._origin: Any = np.nan
        self._sums: Any = 0

    def add(self, numbers: np.ndarray) -> None:
        present = ~np.isnan(numbers)
        firsts = numbers[present.argmax(axis=0), np.arange(numbers.shape[1])].astype(np.float64)
        self._origin = np.where(np.isnan(self._origin), firsts, self._origin)
        offsets = np.where(present, numbers - self._origin, 0)
        self._sums += np.stack([present.sum(axis=0), offsets.sum(axis=0), np.square(offsets).sum(axis=0)])

    def result(self) -> dict[str, list[float]]:
        """Rounded to float32, which hides the order of the sums."""
        count, offset, square = np.maximum(self._sums[0], 1), self._sums[1], self._sums[2]
        deviation = np.sqrt(np.maximum(square / count - (offset / count) ** 2, 0)).astype(np.float32)
        mean = np.nan_to_num(self._origin + offset / count).astype(np.float32)
        return {"mean": mean.tolist(), "deviation": np.where(deviation > 0, deviation, 1).tolist()}
