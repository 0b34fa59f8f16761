"""Fits the transforms to a sample of the training data: moments and quantiles."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ...config import Config
from ...config.fitted import Fitted
from ..decoding.decoder import Decoder
from ..reading.groups import RowGroup
from .sampling import numbers_in, sample

SAMPLE_ROWS = 2**20


def fit_transforms(config: Config, groups: Sequence[RowGroup]) -> Fitted:
    """Return `config.fitted`, with the moments of standardised columns and the boundaries of quantile buckets.

    The config's shapes must be fitted first. What it has fitted already stays.
    """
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
            values[name].append(numbers_in(decoder, records, column, fitted.precise.get(column.name, False)))
    boundaries = {name: quantiles(np.concatenate(parts), config.tables[name].buckets) for name, parts in values.items()}
    return replace(
        fitted,
        moments=fitted.moments
        | {x.name: moments.result(fitted.precise.get(x.name, False)) for x, moments in scaled.items()},
        boundaries=fitted.boundaries | boundaries,
    )


def quantiles(numbers: np.ndarray, buckets: Any) -> list[float]:
    """Return the boundaries of equally full buckets. Each is a value of the data, so ties leave fewer buckets."""
    ordered = np.sort(numbers)
    if not len(ordered) or ordered[0] == ordered[-1]:
        return []
    chosen = ordered[np.arange(1, buckets) * len(ordered) // buckets]
    # Where the least value fills several buckets, the next one begins the second.
    after_least = ordered[np.searchsorted(ordered, ordered[0], "right")]
    return np.unique(np.maximum(chosen, after_least)).tolist()


class _Moments:
    """Accumulates the mean and standard deviation of each element of a column.

    It sums about each element's first value, so that a large mean does not swallow a small deviation.
    """

    def __init__(self) -> None:
        self._origin: Any = np.nan
        self._sums: Any = 0

    def add(self, numbers: np.ndarray) -> None:
        """Add samples, [rows, width]. NaN stands for a null, and is left out."""
        present = ~np.isnan(numbers)
        firsts = numbers[present.argmax(axis=0), np.arange(numbers.shape[1])].astype(np.float64)
        self._origin = np.where(np.isnan(self._origin), firsts, self._origin)
        offsets = np.where(present, numbers - self._origin, 0)
        self._sums += np.stack([present.sum(axis=0), offsets.sum(axis=0), np.square(offsets).sum(axis=0)])

    def result(self, precise: bool) -> dict[str, list[float]]:
        """Return each element's `mean` and `deviation`, rounded to float32, which hides the order of the sums.

        For a `precise` column, only the mean's distance from the first value is rounded.
        """
        count, offset, square = np.maximum(self._sums[0], 1), self._sums[1], self._sums[2]
        deviation = np.sqrt(np.maximum(square / count - (offset / count) ** 2, 0)).astype(np.float32)
        mean = np.nan_to_num(self._origin + offset / count).astype(np.float32)
        if precise:
            mean = np.nan_to_num(self._origin + (offset / count).astype(np.float32))
        return {"mean": mean.tolist(), "deviation": np.where(deviation > 0, deviation, 1).tolist()}
