"""Turns Arrow record batches into the samples that a config asks for."""

import numpy as np
import pyarrow as pa

from app.config import Config
from app.copying import copy_runs
from app.data.batch import Batch, Jagged, offsets_of
from app.data.columns import Bags, element_type, to_bags, to_floats, to_labels
from app.data.files import Column, blaming
from app.data.ids import is_id, is_number


def _holds_ids(kind: pa.DataType) -> bool:
    return is_id(element_type(kind))


def _holds_weights(kind: pa.DataType) -> bool:
    return is_number(element_type(kind))


class Decoder:
    def __init__(self, config: Config) -> None:
        self._data, self._features = config.data, config.features
        self._weighted = any(feature.weights for feature in self._features)
        self.columns = [Column(name, "data.label", is_number, "0 and 1, or booleans") for name in self._data.labels]
        self.columns += [Column(name, "data.dense", is_number, "numbers") for name in self._data.dense]
        for feature in self._features:
            key = f"tables.{feature.table_name}"
            expected = "integers or strings, one or a list"
            self.columns.append(Column(feature.column, f"{key}.features", _holds_ids, expected))
            if feature.weights:
                self.columns.append(Column(feature.weights, f"{key}.weights", _holds_weights, "numbers"))

    def empty(self) -> Batch:
        lengths = np.empty((0, len(self._features)), np.int32)
        ids = Jagged(lengths, np.empty(0, np.int64), np.empty(0, np.float32) if self._weighted else None)
        dense, labels = (np.empty((0, len(names)), np.float32) for names in (self._data.dense, self._data.labels))
        return Batch(dense, labels, ids)

    def decode(self, records: pa.RecordBatch, path: str, first_row: int) -> Batch:
        labels = np.empty((records.num_rows, len(self._data.labels)), np.float32)
        for i, name in enumerate(self._data.labels):
            with blaming(path, first_row, name):
                labels[:, i] = to_labels(records[name])
        dense = np.empty((records.num_rows, len(self._data.dense)), np.float32)
        for i, name in enumerate(self._data.dense):
            with blaming(path, first_row, name):
                numbers = to_floats(records[name], null=0)
            if self._data.transforms.get(name) == "log1p":
                numbers = np.sign(numbers) * np.log1p(np.abs(numbers), dtype=np.float64)
            dense[:, i] = numbers
        bags = []
        for feature in self._features:
            weights = records[feature.weights] if feature.weights else None
            with blaming(path, first_row, feature.column):
                bags.append(to_bags(records[feature.column], weights, feature.table.rows))
        return Batch(dense, labels, self._interleave(bags))

    def _interleave(self, features: list[Bags]) -> Jagged:
        lengths = np.stack([bags.lengths for bags in features], axis=1, dtype=np.int32)
        offsets = offsets_of(lengths)
        values = np.empty(offsets[-1], np.int64)
        weights = np.ones(offsets[-1], np.float32) if self._weighted else None
        for i, bags in enumerate(features):
            starts, places = offsets_of(bags.lengths), offsets[i : -1 : len(features)].copy()
            copy_runs(bags.values, starts, bags.lengths, values, places)
            if bags.weights is not None:
                copy_runs(bags.weights, starts, bags.lengths, weights, places)
        return Jagged(lengths, values, weights)
