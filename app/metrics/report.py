"""All metrics of all labels."""

import statistics
from pathlib import Path
from typing import Any

import numpy as np

from ..config.data import DataConfig
from ..data.batch import NO_GROUP
from ..distributed.process_group import ProcessGroup
from ..errors import EmbankError
from .binary import BinaryMetrics
from .grouped import GroupedAuc

_NAMES = {
    "auc": "AUC",
    "grouped_auc": "grouped AUC",
    "logloss": "log loss",
    "normalized_entropy": "normalised entropy",
    "calibration": "calibration",
}


class Metrics:
    """Accumulates every metric of every label, over all ranks. Every call is a collective."""

    def __init__(self, data: DataConfig, process_group: ProcessGroup, scratch: Path) -> None:
        self._labels, self._process_group = data.labels, process_group
        self._binary = [BinaryMetrics() for _ in data.labels]
        self._grouped = [GroupedAuc(process_group, scratch) for _ in data.labels if data.group]

    def add(self, logits: np.ndarray, labels: np.ndarray, weights: np.ndarray, groups: np.ndarray) -> None:
        """Add a batch's `logits` [samples, labels], with its `labels`, `weights` and `groups` as `Batch` holds them."""
        if not np.isfinite(logits).all():
            raise EmbankError(
                "The model gave a score that is not finite. Check the dense columns of the data it scored."
            )
        weights = weights.prod(axis=1)
        for label, binary in enumerate(self._binary):
            binary.add(logits[:, label], labels[:, label], weights)
        for label, grouped in enumerate(self._grouped):
            known = groups[:, 0] != NO_GROUP
            grouped.add(groups[known, 0], logits[known, label], labels[known, label], weights[known])

    def compute(self) -> dict[str, Any]:
        """Return the metrics by name, on every rank.

        With several labels they are the means, and each label's own metrics are under `labels`.
        """
        each = self._process_group.all_gather_object([binary.compute(self._process_group) for binary in self._binary])[
            0
        ]
        for scores, grouped in zip(each, self._grouped, strict=False):
            scores["grouped_auc"] = grouped.compute()
        if len(each) == 1:
            return each[0]
        defined = {name: [scores[name] for scores in each if scores[name] is not None] for name in each[0]}
        means = {name: statistics.fmean(values) if values else None for name, values in defined.items()}
        return means | {"samples": each[0]["samples"], "labels": dict(zip(self._labels, each, strict=True))}


def format_metrics(metrics: dict[str, Any]) -> list[str]:
    """Format metrics as lines for the log: one for all labels, then one for each label if there are several."""

    def line(scores: dict[str, Any]) -> str:
        shown = {
            name: "undefined" if scores[name] is None else f"{scores[name]:.4f}" for name in _NAMES if name in scores
        }
        return ", ".join(f"{_NAMES[name]} {value}" for name, value in shown.items())

    own = [f"  {label}: {line(scores)}." for label, scores in metrics.get("labels", {}).items()]
    return [f"{line(metrics)}, on {metrics['samples']:,} samples.", *own]
