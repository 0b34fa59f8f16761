"""Turns records into the samples that a config asks for."""

import functools
from typing import Literal

import numpy as np
import pyarrow as pa

from ...config import Config, Feature
from ...errors import InputError
from ..batch import NO_GROUP, Batch, Jagged
from ..columns import Column
from ..records import Records
from .arrays import BadValueError
from .bags import Bags, bucketise, interleave, to_bags
from .numbers import log1p, to_labels, to_sample_weights, to_vectors, to_word_labels
from .objects import expand_vectors, split_maps
from .spelling import respell_ids
from .text_lists import split_lists

Purpose = Literal["train", "eval", "train+eval", "score"]


class Decoder:
    """Decodes records into batches: the one path from a cell to its ids and numbers, in training and all scoring.

    `columns` lists what the records must hold. Scoring reads no label, and only evaluation reads `data.group`.
    """

    def __init__(self, config: Config, purpose: Purpose = "train") -> None:
        data, labelled = config.data, purpose != "score"
        self._config, self._data, self._fitted = config, data, config.fitted
        column = functools.partial(Column, cell_rule=config.fitted.cell_rule)
        self.labels = [
            column(name, "data.label", "numbers" if data.positive_of(name) is None else "raw")
            for name in data.labels
            if labelled
        ]
        self.dense = [column(name, "data.dense", "numbers") for name in data.dense]
        self._sample_weight, self.group = list[Column](), list[Column]()
        if data.sample_weight and labelled:
            self._sample_weight = [column(data.sample_weight, "data.sample_weight", "numbers", purpose == "eval")]
        if data.group and "eval" in purpose:
            self.group = [column(data.group, "data.group", "ids")]
        self.ids, self.weights = list[Column](), list[Column | None]()
        for feature in config.features:
            key, numeric = f"tables.{feature.table_name}", feature.table.buckets is not None
            self.ids.append(column(feature.column, f"{key}.features", "weights" if numeric else "ids"))
            self.weights.append(column(feature.weights, f"{key}.weights", "weights") if feature.weights else None)
        self.columns = [*self.labels, *self.dense, *self._sample_weight, *self.group, *self.ids]
        self.columns += filter(None, self.weights)
        self._is_weighted = any(self.weights) or any(self._fitted.shapes.get(x.name) == "map" for x in self.ids)

    def empty(self) -> Batch:
        """Return a batch of no samples, with the columns that `decode` gives."""
        weights = np.empty(0, np.float32) if self._is_weighted else None
        return self._batch(Jagged(np.empty((0, len(self.ids)), np.int32), np.empty(0, np.int64), weights))

    def _batch(self, ids: Jagged) -> Batch:
        widths = self._config.dense_dim, len(self.labels), len(self._sample_weight)
        dense, labels, weights = (np.ones((len(ids), width), np.float32) for width in widths)
        return Batch(dense, labels, weights, np.full((len(ids), len(self.group)), NO_GROUP), ids)

    def decode(self, records: Records) -> Batch:
        """Return the records as a batch. Raises BadRowError for a value that cannot be decoded."""
        features = zip(self._config.features, self.ids, self.weights, strict=True)
        batch = self._batch(interleave([self._bags(records, *feature) for feature in features], self._is_weighted))
        for i, column in enumerate(self.labels):
            batch.labels[:, i] = self._label(records, column)
        self._fill_dense(records, batch.dense)
        for column in filter(records.__contains__, self._sample_weight):
            with records.blaming(column):
                batch.weights[:] = to_sample_weights(split_lists(records[column], None))
        for column in self.group:
            with records.blaming(column):
                groups = to_bags(self.ids_and_weights(records, column)[0])
                if (several := groups.lengths > 1).any():
                    raise BadValueError(int(several.argmax()), "it has several ids. Give a sample one group")
            batch.groups[groups.lengths == 1, 0] = groups.values
        return batch

    def lists(self, records: Records, column: Column) -> pa.Array:
        """Return a column with its lists in text split, and its Spark vectors written out."""
        with records.blaming(column):
            lists = split_lists(records[column], None if column.role == "raw" else self._data.separator_of(column.name))
            return expand_vectors(lists) if column.role == "numbers" else lists

    def ids_and_weights(self, records: Records, column: Column) -> tuple[pa.Array, pa.Array | None]:
        """Return a column's ids as they are hashed, and their weights if its cells are maps."""
        lists = self.lists(records, column)
        with records.blaming(column):
            ids, weights = split_maps(lists, in_text=column.cell_rule > 1)
            if column.cell_rule > 1 and column.role == "ids":
                ids = respell_ids(ids, self._fitted.integer_ids.get(column.name, False))
        return ids, weights

    def numbers(self, records: Records, column: Column) -> np.ndarray:
        """Return a dense column before it is standardised: [rows, width], with NaN for a null."""
        width, precise = self._fitted.widths.get(column.name, 1), self._fitted.precise.get(column.name, False)
        with records.blaming(column):
            numbers = to_vectors(self.lists(records, column), width, precise)
        return log1p(numbers) if "log1p" in self._data.transforms_of(column.name) else numbers

    def _label(self, records: Records, column: Column) -> np.ndarray:
        lists, name = self.lists(records, column), column.name
        with records.blaming(column):
            if (positive := self._data.positive_of(name)) is not None:
                return to_word_labels(lists, positive, self._fitted.negative_labels.get(name))
            return to_labels(lists, self._data.threshold_of(name), -1 if name in self._fitted.signed_labels else 0)

    def _fill_dense(self, records: Records, dense: np.ndarray) -> None:
        at = 0
        for column in self.dense:
            numbers = self.numbers(records, column)
            if moments := self._fitted.moments.get(column.name):
                numbers = (numbers - np.array(moments["mean"])) / np.array(moments["deviation"])
            dense[:, at : at + numbers.shape[1]] = numbers
            at += numbers.shape[1]
        np.nan_to_num(dense, copy=False)

    def _bags(self, records: Records, feature: Feature, column: Column, weights_column: Column | None) -> Bags:
        table, (ids, weights) = feature.table, self.ids_and_weights(records, column)
        # In scoring, an id past the table's rows is one more that was never trained.
        rows = table.rows if table.hash or self.labels else None
        is_map = self._fitted.shapes.get(column.name) == "map"
        if weights_column and not (is_map and weights_column.name == column.name):
            listed, mapped = self.ids_and_weights(records, weights_column)
            weights = listed if mapped is None else mapped
        elif weights is not None and not (is_map or weights_column):
            raise InputError(
                f"{records.path} has maps in the column {column.name!r}, and the first training rows had none. Give "
                f"lists of ids, or train with tables.{feature.table_name}.weights: {{{column.name}: {column.name}}}."
            )
        with records.blaming(column):
            if table.buckets is not None:
                given = table.buckets if isinstance(table.buckets, list) else []
                boundaries = self._fitted.boundaries.get(feature.table_name, given)
                ids = bucketise(ids, boundaries, self._fitted.precise.get(column.name, False))
            return to_bags(ids, weights, rows=rows, hashed=table.hash, last=table.last)
