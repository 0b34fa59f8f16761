"""AUC and log loss over all ranks, in bounded memory."""

import statistics
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from app.collectives import Channel

_MAX_BINS = 2**20


class BinaryMetrics:
    """Counts the labels at each distinct score. Past `max_bins` of them, the nearest scores merge into ties."""

    def __init__(self, max_bins: int = _MAX_BINS) -> None:
        self._max_bins, self._dropped_bits = max_bins, 0
        self._parts = [(np.empty(0, np.uint32), np.empty((0, 2)))]  # (keys, [negatives, positives])
        self._pending = 0
        self._loss = 0.0

    def add(self, logits: np.ndarray, labels: np.ndarray) -> None:
        self._loss += float(np.logaddexp(0, np.where(labels == 1, -logits, logits).astype(np.float64)).sum())
        bits = (logits.astype(np.float32) + np.float32(0)).view(np.uint32)  # Adding 0 turns -0 into 0.
        keys = np.where(bits >> 31 == 1, ~bits, bits | np.uint32(2**31))  # Ordered as the floats are.
        self._parts.append((keys, np.stack([1 - labels, labels], axis=1, dtype=np.float64)))
        self._pending += len(keys)
        if self._pending > self._max_bins:
            self._merge()

    def _merge(self) -> None:
        keys, counts = (np.concatenate(arrays) for arrays in zip(*self._parts, strict=True))
        order = np.argsort(keys)
        keys, counts = keys[order], counts[order]
        while True:
            keys = keys >> self._dropped_bits << self._dropped_bits
            firsts = np.flatnonzero(np.diff(keys.astype(np.int64), prepend=-1))
            if len(firsts) <= self._max_bins:
                break
            self._dropped_bits += 1
        self._parts, self._pending = [(keys[firsts], np.add.reduceat(counts, firsts))], 0

    def compute(self, channel: Channel) -> dict[str, float | None] | None:
        """A collective. The first rank gets the result. The AUC is None if only one label occurs."""
        self._merge()
        message: list[np.ndarray] = [*self._parts[0], np.array([self._dropped_bits])]
        received = channel.swap_arrays(
            [[part if rank == 0 else part[:0] for part in message] for rank in range(channel.size)]
        )
        loss = channel.sum(torch.tensor([self._loss], dtype=torch.float64)).item()
        if channel.rank != 0:
            return None
        self._parts = [(keys, counts.reshape(-1, 2)) for keys, counts, _ in received]
        self._dropped_bits = max(int(bits[0]) for *_, bits in received)
        self._merge()
        negatives, positives = self._parts[0][1].T
        samples, pairs = int(negatives.sum() + positives.sum()), negatives.sum() * positives.sum()
        wins = positives @ (np.cumsum(negatives) - negatives / 2)
        return {"auc": float(wins / pairs) if pairs else None, "logloss": loss / samples, "samples": samples}


def combined(names: Sequence[str], each: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """With several labels: the means, and each label's own metrics under `labels`."""
    if len(each) == 1:
        return each[0]
    aucs = [scores["auc"] for scores in each if scores["auc"] is not None]
    return {
        "auc": statistics.fmean(aucs) if aucs else None,
        "logloss": statistics.fmean(scores["logloss"] for scores in each),
        "samples": each[0]["samples"],
        "labels": dict(zip(names, each, strict=True)),
    }
