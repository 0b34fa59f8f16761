"""Turns records into the samples that a config asks for."""

from typing import Literal

import numpy as np
import pyarrow as pa

from app.config import Config, Feature
from app.copying import copy_runs
from app.data.arrays import BadValueError
from app.data.bags import Bags, bucketise, to_bags
from app.data.batch import NO_GROUP, Batch, Jagged, offsets_of
from app.data.columns import Column
from app.data.numbers import log1p, to_labels, to_sample_weights, to_vectors
from app.data.records import Records
from app.data.text_lists import split_lists

Purpose = Literal["train", "eval", "train+eval", "score"]


class Decoder:
    """Scoring reads no label, and only evaluation reads `data.group`."""

    def __init__(self, config: Config, purpose: Purpose = "train") -> None:
        data, labelled = config.data, purpose != "score"
        self._config, self._data, self._fitted = config, data, config.fitted
        self.labels = [Column(name, "data.label", "numbers") for name in data.labels if labelled]
        self.dense = [Column(name, "data.dense", "numbers") for name in data.dense]
        self._sample_weight, self._group = list[Column](), list[Column]()
        if data.sample_weight and labelled:
            self._sample_weight = [Column(data.sample_weight, "data.sample_weight", "numbers", purpose == "eval")]
        if data.group and "eval" in purpose:
            self._group = [Column(data.group, "data.group", "ids")]
        self.ids, self._weights = list[Column](), list[Column | None]()
        for feature in config.features:
            key, numeric = f"tables.{feature.table_name}", feature.table.buckets is not None
            self.ids.append(Column(feature.column, f"{key}.features", "weights" if numeric else "ids"))
            self._weights.append(Column(feature.weights, f"{key}.weights", "weights") if feature.weights else None)
        self.columns = [*self.labels, *self.dense, *self._sample_weight, *self._group, *self.ids]
        self.columns += filter(None, self._weights)

    def empty(self) -> Batch:
        weights = np.empty(0, np.float32) if any(self._weights) else None
        return self._batch(Jagged(np.empty((0, len(self.ids)), np.int32), np.empty(0, np.int64), weights))

    def _batch(self, ids: Jagged) -> Batch:
        widths = self._config.dense_dim, len(self.labels), len(self._sample_weight)
        dense, labels, weights = (np.ones((len(ids), width), np.float32) for width in widths)
        return Batch(dense, labels, weights, np.full((len(ids), len(self._group)), NO_GROUP), ids)

    def decode(self, records: Records) -> Batch:
        features = zip(self._config.features, self.ids, self._weights, strict=True)
        batch = self._batch(_interleave([self._bags(records, *feature) for feature in features]))
        for i, column in enumerate(self.labels):
            negative = -1 if column.name in self._fitted.signed_labels else 0
            with records.blaming(column):
                batch.labels[:, i] = to_labels(records[column], self._data.threshold_of(column.name), negative)
        self._fill_dense(records, batch.dense)
        for column in filter(records.__contains__, self._sample_weight):
            with records.blaming(column):
                batch.weights[:] = to_sample_weights(records[column])
        for column in self._group:
            with records.blaming(column):
                groups = to_bags(records[column])
                if (several := groups.lengths > 1).any():
                    raise BadValueError(int(several.argmax()), "it has several ids. Give a sample one group")
            batch.groups[groups.lengths == 1, 0] = groups.values
        return batch

    def _fill_dense(self, records: Records, dense: np.ndarray) -> None:
        at = 0
        for column in self.dense:
            numbers = self.numbers(records, column)
            if moments := self._fitted.moments.get(column.name):
                numbers = (numbers - np.array(moments["mean"])) / np.array(moments["deviation"])
            dense[:, at : at + numbers.shape[1]] = numbers
            at += numbers.shape[1]
        np.nan_to_num(dense, copy=False)

    def lists(self, records: Records, column: Column) -> pa.Array:
        with records.blaming(column):
            return split_lists(records[column], self._data.list_separator)

    def numbers(self, records: Records, column: Column) -> np.ndarray:
        """A dense column before it is standardised: [rows, width], with NaN for a null."""
        with records.blaming(column):
            numbers = to_vectors(self.lists(records, column), self._fitted.widths.get(column.name, 1))
        return log1p(numbers) if "log1p" in self._data.transforms_of(column.name) else numbers

    def _bags(self, records: Records, feature: Feature, column: Column, weights_column: Column | None) -> Bags:
        table, ids = feature.table, self.lists(records, column)
        # In scoring, an id past the table's rows is one more that was never trained.
        rows = table.rows if table.hash or self.labels else None
        weights = self.lists(records, weights_column) if weights_column else None
        with records.blaming(column):
            if table.buckets is not None:
                given = table.buckets if isinstance(table.buckets, list) else []
                ids = bucketise(ids, self._fitted.boundaries.get(feature.table_name, given))
            return to_bags(ids, weights, rows=rows, hashed=table.hash, last=table.last)


def _interleave(features: list[Bags]) -> Jagged:
    lengths = np.stack([bags.lengths for bags in features], axis=1, dtype=np.int32)
    offsets = offsets_of(lengths)
    values = np.empty(offsets[-1], np.int64)
    weights = np.ones(offsets[-1], np.float32) if any(bags.weights is not None for bags in features) else None
    for i, bags in enumerate(features):
        starts, places = offsets_of(bags.lengths), offsets[i : -1 : len(features)].copy()
        copy_runs(bags.values, starts, bags.lengths, values, places)
        if bags.weights is not None:
            copy_runs(bags.weights, starts, bags.lengths, weights, places)
    return Jagged(lengths, values, weights)
