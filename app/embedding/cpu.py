"""The CPU back end: FBGEMM's TBE operator pools, and numba kernels accumulate and update."""

import functools
import logging

import numpy as np
import torch
from torch import Tensor

from app.copying import copy_rows
from app.embedding.optimizers import Update
from app.embedding.reference import DeviceBags, TorchBackend
from app.jit import kernel
from app.memory import lazy_zeros

_SUM = 0  # FBGEMM's PoolingMode.SUM
_NO_WEIGHTS = np.empty(0, np.float32)
F32 = np.float32


@functools.cache
def has_fbgemm() -> bool:
    root = logging.getLogger()
    level = root.level
    root.setLevel(max(level, logging.WARNING))  # FBGEMM announces each of its libraries there.
    try:
        import fbgemm_gpu  # noqa: F401 - registers the operators
    except (ImportError, OSError) as error:
        logging.getLogger(__name__).warning(
            "FBGEMM did not load (%s), so torch pools instead. The `cpu` extra installs it.", error
        )
        return False
    finally:
        root.setLevel(level)
    return True


class CpuBackend(TorchBackend):
    """Rows move through NumPy: torch would start a second team of threads on the prefetch thread."""

    def __init__(self) -> None:
        super().__init__(torch.device("cpu"))
        self._fbgemm = has_fbgemm()

    def allocate(self, rows: int, width: int) -> Tensor:
        return torch.from_numpy(lazy_zeros((rows, width), np.float32))

    def read_rows(self, source: Tensor, slots: np.ndarray, values: np.ndarray) -> None:
        copy_rows(values, None, source.numpy(), slots)

    def write_rows(self, target: Tensor, slots: np.ndarray, values: np.ndarray) -> None:
        copy_rows(target.numpy(), slots, values, None)

    def pool(self, rows: Tensor, bags: DeviceBags) -> Tensor:
        if not self._fbgemm or not len(bags.indices):
            return super().pool(rows, bags)
        # To TBE the cache is one table, whichever tables its slots hold, so one call pools them all.
        count, dim = rows.shape
        return torch.ops.fbgemm.dense_embedding_codegen_lookup_function(
            dev_weights=rows.view(-1),
            weights_offsets=torch.zeros(1, dtype=torch.int64),
            D_offsets=torch.tensor([0, dim], dtype=torch.int32),
            total_D=dim,
            max_D=dim,
            hash_size_cumsum=torch.tensor([0, count]),
            total_hash_size_bits=count.bit_length(),
            indices=bags.indices,
            offsets=bags.offsets,
            pooling_mode=_SUM,
            indice_weights=bags.weights,
            feature_requires_grad=None,
        )

    def accumulate(self, gradients: Tensor, bags: DeviceBags, pooled_gradients: Tensor) -> None:
        weights = _NO_WEIGHTS if bags.weights is None else bags.weights.numpy()
        pooled = pooled_gradients.contiguous().numpy()
        _accumulate(gradients.numpy(), bags.offsets.numpy(), bags.indices.numpy(), weights, pooled)

    def update(self, weights: Tensor, state: Tensor, slots: Tensor, gradients: Tensor, update: Update) -> None:
        config = update.config
        rows = weights.numpy(), slots.numpy(), gradients.numpy(), F32(update.scale), F32(config.lr)
        if config.optimizer == "sgd":
            _sgd(*rows)
        elif config.optimizer == "rowwise_adagrad":
            _rowwise_adagrad(*rows, state.numpy(), F32(config.eps))
        else:
            decays = np.array([config.beta1, 1 - config.beta1, config.beta2, 1 - config.beta2], F32)
            _partial_rowwise_adam(*rows, state.numpy(), F32(config.eps), decays, np.array(update.corrections, F32))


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
def _descend(row: np.ndarray, direction: np.ndarray, rate: np.float32) -> None:
    for column in range(len(row)):
        row[column] -= rate * direction[column]


@kernel
def _sgd(weights: np.ndarray, slots: np.ndarray, gradients: np.ndarray, scale: F32, lr: F32) -> None:
    for i in range(len(slots)):
        _descend(weights[slots[i]], gradients[i], lr * scale)


@kernel
def _rowwise_adagrad(
    weights: np.ndarray, slots: np.ndarray, gradients: np.ndarray, scale: F32, lr: F32, state: np.ndarray, eps: F32
) -> None:
    for i in range(len(slots)):
        state[slots[i], 0] += _mean_square(gradients[i], scale)
        _descend(weights[slots[i]], gradients[i], lr * scale / (np.sqrt(state[slots[i], 0]) + eps))


@kernel
def _partial_rowwise_adam(
    weights: np.ndarray,
    slots: np.ndarray,
    gradients: np.ndarray,
    scale: F32,
    lr: F32,
    state: np.ndarray,
    eps: F32,
    decays: np.ndarray,
    corrections: np.ndarray,
) -> None:
    keep_first, take_first, keep_second, take_second = decays
    for i in range(len(slots)):
        gradient, first = gradients[i], state[slots[i], 1:]
        second = keep_second * state[slots[i], 0] + take_second * _mean_square(gradient, scale)
        state[slots[i], 0] = second
        for column in range(len(first)):
            first[column] = keep_first * first[column] + take_first * (scale * gradient[column])
        _descend(weights[slots[i]], first, lr / corrections[0] / (np.sqrt(second / corrections[1]) + eps))
