"""Scores samples with an export, in this process."""

import itertools
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import safetensors.torch
import torch

from ...config import Config
from ...data.batch import Batch, Jagged
from ...data.decoding.decoder import Decoder
from ...data.frames import records_in
from ...embedding.distinct import Distinct
from ...errors import EmbankError, InputError
from ...kernels.jit import kernel
from ...models.build import build_model
from ..exports.description import CODE, DESCRIPTION, MODEL, Description, damaged
from ..exports.whole_files import check_code, read_class, read_whole
from .coverage import Coverage
from .lookup import TableLookup
from .user_code import UserCode


def score_columns(labels: list[str]) -> list[tuple[str, int]]:
    """Return each output column's name and its label's number. With several labels, `score` is the first one's."""
    return [("score", 0), *((f"score_{label}", i) for i, label in enumerate(labels) if len(labels) > 1)]


def require_whole(description: Description, shown: object) -> None:
    """Raise InputError if the export is a delta. `shown` names it in the message."""
    if description.base:
        raise InputError(f"{shown} is a delta, which cannot score alone. Merge it into its base with `embank apply`.")


def _read_description(folder: Path) -> Description:
    try:
        description = Description.decode((folder / DESCRIPTION).read_bytes(), str(folder / DESCRIPTION))
    except OSError:
        raise damaged(folder / DESCRIPTION) from None
    require_whole(description, folder)
    return description


def _dense_model(config: Config, folder: Path, weights: bytes) -> torch.nn.Module:
    """Build the model with the export's own code, and load its weights.

    The caller's modules and random generator stay as they were.
    """
    with UserCode(folder / CODE).importable(), torch.random.fork_rng([]):
        model = build_model(config).eval()
    try:
        model.load_state_dict(safetensors.torch.load(weights))
    except RuntimeError as error:
        problem = " ".join(str(error).split())
        raise InputError(
            f"The model's code, or its settings in {folder / DESCRIPTION}, no longer fit its weights: {problem} "
            "Undo that change."
        ) from None
    return model


class Scorer:
    """Scores Arrow tables with an export. Making one checks and loads the dense model; rows are read as needed.

    Args:
        folder: A local export that is not a delta.

    Example:
        >>> Scorer("models/shop").predict(pa.table({"user_id": [7], "item_id": ["a1"]}))["score"]
    """

    def __init__(self, folder: str | Path) -> None:
        folder = Path(folder).absolute()
        description = _read_description(folder)
        weights = read_whole(folder / MODEL, description.dense_sha256)
        check_code(folder, description)
        self.config = config = replace(description.config, model_class=read_class(folder, description))
        self._decoder = Decoder(config, "score")
        self._tables = [TableLookup(folder, table, description.dtype) for table in description.tables]
        self._table_of = np.array([feature.table_number for feature in config.features], np.int32)
        self._dims = np.array([table.dim for table in description.tables])
        self._is_mean = np.array([feature.table.pooling == "mean" for feature in config.features])
        self._model = _dense_model(config, folder, weights)

    def predict(self, samples: pa.Table) -> pa.Table:
        """Return a table with each row's probability in `score`, and with several labels in `score_LABEL` too."""
        logits = [np.empty((0, len(self.config.data.labels)), np.float32)]
        for records in records_in(samples, self._decoder.columns):
            logits.append(self.logits(self._decoder.decode(records)))
        return pa.table(self.scores(np.concatenate(logits)))

    def scores(self, logits: np.ndarray) -> dict[str, np.ndarray]:
        """Turn logits [samples, labels] into the output columns."""
        if np.isnan(logits).any():
            raise EmbankError("The model gave a score that is not a number. Check the data's dense columns.")
        chances = torch.from_numpy(logits).sigmoid().numpy()
        return {name: chances[:, label] for name, label in score_columns(self.config.data.labels)}

    @torch.inference_mode()
    def logits(self, batch: Batch, coverage: Coverage | None = None) -> np.ndarray:
        """Return the logits [samples, labels] of a decoded batch, and count its ids in `coverage`."""
        vectors = torch.from_numpy(self._pool(batch.ids, coverage)).split(self._dims[self._table_of].tolist(), dim=1)
        pooled = {feature.key: x.contiguous() for feature, x in zip(self.config.features, vectors, strict=True)}
        return self._model(torch.from_numpy(batch.dense), pooled).float().reshape(len(batch), -1).numpy()

    def _pool(self, ids: Jagged, coverage: Coverage | None) -> np.ndarray:
        """Return all features' pooled vectors side by side, as [samples, sum of dims]."""
        rows = Distinct.of(ids, self._table_of)
        edges = itertools.pairwise(np.searchsorted(rows.tables, np.arange(len(self._tables) + 1)))
        found = [table.find(rows.ids[a:b]) for table, (a, b) in zip(self._tables, edges, strict=True)]
        numbers = np.concatenate([vectors.ravel() for vectors, _ in found])
        if coverage is not None:
            coverage.add(self._coverage(rows, np.concatenate([has_row for _, has_row in found])))
        widths = self._dims[rows.tables]
        starts = (np.cumsum(widths) - widths)[rows.row_of_id]
        weights = np.ones(len(ids.values), np.float32) if ids.weights is None else ids.weights
        scales = np.where(self._is_mean, ids.mean_scales(), np.float32(1))
        return _pool(numbers, starts, weights, ids.offsets, self._dims[self._table_of], scales)

    def _coverage(self, rows: Distinct, has_row: np.ndarray) -> Coverage:
        uses = np.bincount(rows.row_of_id, minlength=len(rows))
        counts = [np.bincount(rows.tables, weights, len(self._tables)) for weights in (uses * has_row, uses)]
        return Coverage(dict(zip(self.config.tables, np.stack(counts, axis=1).astype(np.int64), strict=True)))


@kernel
def _pool(
    numbers: np.ndarray,
    starts: np.ndarray,
    weights: np.ndarray,
    offsets: np.ndarray,
    dims: np.ndarray,
    scales: np.ndarray,
) -> np.ndarray:
    pooled, bag = np.zeros((len(scales), dims.sum()), np.float32), 0
    for sample in range(len(scales)):
        at = 0
        for feature in range(len(dims)):
            total = pooled[sample, at : at + dims[feature]]
            for i in range(offsets[bag], offsets[bag + 1]):
                row = numbers[starts[i] : starts[i] + dims[feature]]
                for k in range(len(total)):
                    total[k] += weights[i] * row[k]
            for k in range(len(total)):
                total[k] *= scales[sample, feature]
            at, bag = at + dims[feature], bag + 1
    return pooled
