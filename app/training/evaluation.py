"""Scores steps of samples, changing nothing."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from app.metrics.report import Metrics
from app.training.inputs import Step
from app.training.sparse import SparseModel


@torch.no_grad()
def score(
    steps: Iterable[Step],
    sparse: SparseModel,
    logits_of: Callable[[Step, int, list[Tensor]], Tensor],
    metrics: Metrics,
    rank: int,
) -> dict[str, Any]:
    """A collective."""
    for step in steps:
        batch = step.share.batch
        logits = np.empty_like(batch.labels)
        for round_ in range(step.share.cut.rounds):
            start, stop = step.share.cut.round_in_share(round_, rank)
            sums = sparse.pool(step, round_)
            if start < stop:
                logits[start:stop] = logits_of(step, round_, sums).cpu().numpy()
        metrics.add(logits, batch.labels, batch.weights, batch.groups)
    return metrics.compute()
