"""The CPU back end: FBGEMM's TBE operator pools, and numba kernels accumulate and update."""

import numpy as np
import torch
from torch import Tensor

from app.copying import AHEAD, copy_rows, expect
from app.embedding.optimizers import Coefficients, Update, moments
from app.embedding.reference import DeviceBags, TorchBackend, as_stored
from app.embedding.rounding import GRIDS, round_array
from app.embedding.tbe import has_fbgemm, tbe_pool
from app.jit import kernel
from app.memory import lazy_zeros

_NO_WEIGHTS = np.empty(0, np.float32)
F32 = np.float32


class CpuBackend(TorchBackend):
    """Rows move through NumPy: torch would start a second team of threads on the prefetch thread."""

    def __init__(self) -> None:
        super().__init__(torch.device("cpu"))

    def allocate(self, rows: int, width: int, dtype: str = "float32") -> Tensor:
        return torch.from_numpy(lazy_zeros((rows, width), F32 if dtype == "float32" else np.int16)).view(
            getattr(torch, dtype)
        )

    def read_rows(self, source: Tensor, slots: np.ndarray, values: np.ndarray) -> None:
        copy_rows(values, None, as_stored(source).numpy(), slots)

    def write_rows(self, target: Tensor, slots: np.ndarray, values: np.ndarray) -> None:
        copy_rows(as_stored(target).numpy(), slots, values, None)

    def pool(self, rows: Tensor, bags: DeviceBags) -> Tensor:
        return tbe_pool(rows, bags) if has_fbgemm() and len(bags.indices) else super().pool(rows, bags)

    def accumulate(self, gradients: Tensor, bags: DeviceBags, pooled_gradients: Tensor) -> None:
        weights = _NO_WEIGHTS if bags.weights is None else bags.weights.numpy()
        pooled = pooled_gradients.contiguous().numpy()
        _accumulate(gradients.numpy(), bags.offsets.numpy(), bags.indices.numpy(), weights, pooled)

    def update(self, weights: Tensor, state: Tensor, slots: Tensor, gradients: Tensor, update: Update) -> None:
        seconds, _ = moments(update.config.optimizer, weights.shape[1])
        by = Coefficients(*map(F32, update.coefficients))  # type: ignore[arg-type]
        rule = state.numpy(), slots.numpy(), gradients.numpy(), F32(float(update.scale)), seconds, by
        if update.noise is None:
            _update(weights.numpy(), slots.numpy(), *rule)
            return
        rows = weights.index_select(0, slots).float()
        _update(rows.numpy(), np.arange(len(rows)), *rule)
        round_array(rows.numpy(), update.noise.numpy(), GRIDS[weights.dtype])
        self.write_rows(weights, slots.numpy(), as_stored(rows.to(weights.dtype)).numpy())


@kernel
def _accumulate(
    gradients: np.ndarray, offsets: np.ndarray, indices: np.ndarray, weights: np.ndarray, pooled: np.ndarray
) -> None:
    for bag in range(len(pooled)):
        source = pooled[bag]
        for at in range(offsets[bag], offsets[bag + 1]):
            target, weight = gradients[indices[at]], weights[at] if len(weights) else F32(1)
            for column in range(len(source)):
                target[column] += weight * source[column]


@kernel
def _mean_square(gradient: np.ndarray, scale: np.float32) -> np.float32:
    total = F32(0)
    for column in range(len(gradient)):
        total += (scale * gradient[column]) * (scale * gradient[column])
    return total / F32(len(gradient))


@kernel
def _update(
    weights: np.ndarray,
    rows: np.ndarray,
    state: np.ndarray,
    slots: np.ndarray,
    gradients: np.ndarray,
    scale: F32,
    seconds: int,
    by: Coefficients,
) -> None:
    """Gradient `i` belongs to `weights[rows[i]]` and `state[slots[i]]`."""
    dim, has_first = weights.shape[1], state.shape[1] > seconds
    for i in range(len(slots)):
        if i + AHEAD < len(slots):
            expect(np.int64(weights.ctypes.data) + rows[i + AHEAD] * weights.strides[0], weights.strides[0])
            expect(np.int64(state.ctypes.data) + slots[i + AHEAD] * state.strides[0], state.strides[0])
        row, gradient, kept = weights[rows[i]], gradients[i], state[slots[i]]
        direction, rate = gradient, by.rate * scale
        if has_first:
            direction, rate = kept[seconds:], F32(by.rate)
            for column in range(dim):
                direction[column] = by.keep_first * direction[column] + by.take_first * (scale * gradient[column])
        if seconds > 1:
            for column in range(dim):
                square = (scale * gradient[column]) * (scale * gradient[column])
                kept[column] = by.keep_second * kept[column] + by.take_second * square
                divisor = np.sqrt(kept[column] / by.correction) + by.eps
                row[column] = by.shrink * row[column] - rate * direction[column] / divisor
            continue
        if seconds:
            kept[0] = by.keep_second * kept[0] + by.take_second * _mean_square(gradient, scale)
            rate /= np.sqrt(kept[0] / by.correction) + by.eps
        for column in range(dim):
            row[column] = by.shrink * row[column] - rate * direction[column]
