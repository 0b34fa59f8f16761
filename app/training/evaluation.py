"""Scores steps of samples, changing nothing."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from app.collectives import Channel
from app.errors import EmbankError
from app.training.inputs import Step
from app.training.metrics import BinaryMetrics, combined
from app.training.sparse import SparseModel


@torch.no_grad()
def score(
    steps: Iterable[Step],
    sparse: SparseModel,
    logits_of: Callable[[Step, int, list[Tensor]], Tensor],
    labels: list[str],
    channel: Channel,
) -> dict[str, Any] | None:
    """A collective. The first rank gets the metrics."""
    metrics = [BinaryMetrics() for _ in labels]
    for step in steps:
        for round_ in range(step.share.cut.rounds):
            start, stop = step.share.cut.round_in_share(round_, channel.rank)
            sums = sparse.pool(step, round_)
            if start < stop:
                logits = logits_of(step, round_, sums).cpu()
                if not logits.isfinite().all():
                    raise EmbankError("The model gave a score that is not finite. Check data.eval's dense columns.")
                for label, metric in enumerate(metrics):
                    metric.add(logits[:, label].numpy(), step.share.batch.labels[start:stop, label])
    each = [scores for metric in metrics if (scores := metric.compute(channel))]
    return combined(labels, each) if each else None
