"""Turns a forward pass's features into the engine's ids, by the rules that the trainer applies to a file's cells."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import pyarrow as pa

from ..config import Feature, SparseConfig
from ..config.fitted import Fitted
from ..data.batch import Jagged
from ..data.decoding.arrays import BadValueError, flatten, is_list
from ..data.decoding.bags import Bags, bucketise, interleave, to_bags
from ..data.decoding.numbers import to_floats
from ..data.decoding.spelling import respell_ids
from ..data.fitting.transforms import quantiles
from ..errors import InputError
from .features import Features


class IdDecoder:
    """Applies each table's `weights`, `buckets`, `last`, `hash` and `rows`. Any thread may use it."""

    def __init__(self, config: SparseConfig, fitted: Fitted) -> None:
        self.config, self.fitted = config, fitted
        names = (name for feature in config.features for name in (feature.column, feature.weights) if name)
        self.names = dict.fromkeys(names).keys()
        """The keys that a dict of features may have."""

    def decode(self, features: Features, training: bool) -> Jagged:
        """Return the bags of all the tables' features. Those that were not given are empty."""
        samples = len(next(iter(features.values())).values)
        absent = Bags(np.zeros(samples, np.int64), np.empty(0, np.int64), None)
        bags = [self._bags(features, x, training) if x.column in features else absent for x in self.config.features]
        return interleave(bags, weighted=any(own.weights is not None for own in bags))

    def with_quantiles(self, features: Features) -> "IdDecoder":
        """Return a decoder that cuts these features' numbers at their quantiles, where a table's `buckets` says so."""
        boundaries = {}
        for name, table in self.config.tables.items():
            numbers = []
            for column in filter(features.__contains__, table.features if isinstance(table.buckets, int) else []):
                with _blaming(column):
                    elements = flatten(features[column].values)[1]
                    numbers.append(to_floats(elements, nullable=True, precise=True))
            if numbers:
                joined = np.concatenate(numbers)
                boundaries[name] = quantiles(joined[~np.isnan(joined)], table.buckets)
        if not boundaries:
            raise InputError("None of these features feeds a table whose `buckets` is a number of quantiles.")
        return IdDecoder(self.config, replace(self.fitted, boundaries=self.fitted.boundaries | boundaries))

    def _bags(self, features: Features, feature: Feature, training: bool) -> Bags:
        table, (ids, weights) = feature.table, features[feature.column]
        if weights is None and feature.weights:
            if feature.weights not in features:
                raise InputError(
                    f"tables.{feature.table_name}.weights asks for the weights of {feature.column!r}. Give them as "
                    f"{feature.weights!r}, or give the feature as (values, lengths, weights)."
                )
            weights = features[feature.weights].values
        narrow = (ids.type.value_type if is_list(ids.type) else ids.type) in (pa.float16(), pa.float32())
        with _blaming(feature.column):
            if table.buckets is not None:
                precise = self.fitted.precise.get(feature.column, not narrow)
                ids = bucketise(ids, self._boundaries(feature), precise)
            elif narrow and len(flatten(ids)[1]):
                raise InputError(
                    f"The feature {feature.column!r} holds floats, in which large ids lose digits. Give integers, or "
                    f"set tables.{feature.table_name}.buckets if it is a quantity."
                )
            elif self.fitted.cell_rule > 1:
                ids = respell_ids(ids, self.fitted.integer_ids.get(feature.column, False))
            # In evaluation, an id past the table's rows is one more that was never trained.
            rows = table.rows if table.hash or training else None
            return to_bags(ids, weights, rows=rows, hashed=table.hash, last=table.last)

    def _boundaries(self, feature: Feature) -> list[float]:
        if isinstance(feature.table.buckets, list):
            return feature.table.buckets
        if feature.table_name not in self.fitted.boundaries:
            raise InputError(
                f"tables.{feature.table_name}.buckets asks for quantiles, which need a sample of the numbers. First "
                f"call tables.fit_buckets({{{feature.column!r}: numbers}}), or list the boundaries."
            )
        return self.fitted.boundaries[feature.table_name]


@contextmanager
def _blaming(feature: str) -> Iterator[None]:
    try:
        yield
    except BadValueError as error:
        raise InputError(f"The feature {feature!r}, sample {error.index}: {error}.") from None
