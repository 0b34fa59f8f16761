"""The dot products between all of a sample's vectors. On a CPU, batched matrix products this small are slow."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..kernels.copying import address_of, copy_bytes
from ..kernels.jit import kernel
from ..kernels.lanes import LANES, LANES_BYTES, broadcast, load, multiply_add, store
from ..kernels.parallel import parallel_for, part_of
from .layers import can_use_cpu_kernels

F32, U64 = np.float32, np.uint64


def pairwise_dots(vectors: Tensor, last: Tensor) -> Tensor:
    """Return the dot product of each pair of a sample's vectors: [samples, pairs].

    The vectors are those of `vectors` [samples, n, dim], followed by `last` [samples, 0 or 1, dim]. The pairs come in
    the order (0, 1), (0, 2) ... (1, 2) ...
    """
    if can_use_cpu_kernels(vectors):
        return _Dots.apply(vectors.contiguous(), last.contiguous())
    every = torch.cat([vectors, last], dim=1)
    first, second = torch.triu_indices(every.shape[1], every.shape[1], offset=1, device=every.device)
    return torch.bmm(every, every.transpose(1, 2)).flatten(1).index_select(1, first * every.shape[1] + second)


class _Dots(torch.autograd.Function):
    """`pairwise_dots` and its gradient, by CPU kernels."""

    @staticmethod
    def forward(context: Any, vectors: Tensor, last: Tensor) -> Tensor:
        context.save_for_backward(vectors, last)
        count = vectors.shape[1] + last.shape[1]
        dots = vectors.new_empty(len(vectors), count * (count - 1) // 2)
        parallel_for(_forward, vectors.numel(), *(tensor.detach().numpy() for tensor in (vectors, last, dots)))
        return dots

    @staticmethod
    def backward(context: Any, upstream: Tensor) -> tuple[Tensor, ...]:
        gradients = tuple(map(torch.empty_like, context.saved_tensors))
        tensors = (*context.saved_tensors, upstream.contiguous(), *gradients)
        parallel_for(_backward, gradients[0].numel(), *(tensor.detach().numpy() for tensor in tensors))
        return gradients


@kernel
def _product(target: np.ndarray, left: np.ndarray, right: np.ndarray, upper: bool) -> None:
    """Compute `target = left @ right`, on arrays from `_padded`. `upper` skips the blocks below the diagonal."""
    out, source, zero = address_of(target), address_of(right), broadcast(F32(0))
    for i in range(0, len(left), 4):
        for column in range(i // LANES * LANES_BYTES if upper else 0, right.strides[0], LANES_BYTES):
            a = b = c = d = zero
            for j in range(len(right)):
                x = load(source + j * right.strides[0] + column)
                k, row = U64(j), U64(i)  # Unsigned, so that they need no check for counting from the end.
                a, b = multiply_add(a, broadcast(left[row, k]), x), multiply_add(b, broadcast(left[row + U64(1), k]), x)
                c, d = (
                    multiply_add(c, broadcast(left[row + U64(2), k]), x),
                    multiply_add(d, broadcast(left[row + U64(3), k]), x),
                )
            at, stride = out + i * target.strides[0] + column, target.strides[0]
            store(at, a)
            store(at + stride, b)
            store(at + 2 * stride, c)
            store(at + 3 * stride, d)


@kernel
def _padded(rows: int, columns: int) -> np.ndarray:
    """Return a matrix of zeros, padded to whole blocks of 4 rows by LANES columns."""
    return np.zeros((-(-rows // 4) * 4, -(-columns // LANES) * LANES), F32)


@kernel
def _move(x: np.ndarray, vectors: np.ndarray, last: np.ndarray, sample: int, inwards: bool) -> None:
    """Copy one sample's vectors into the rows of `x`, or, unless `inwards`, back out of them."""
    some, size = vectors.shape[1], 4 * vectors.shape[2]
    for i in range(some + last.shape[1]):
        inner = address_of(x) + i * x.strides[0]
        outer = address_of(vectors) + (sample * some + i) * size if i < some else address_of(last) + sample * size
        copy_bytes(inner if inwards else outer, outer if inwards else inner, size)


@kernel
def _forward(part: int, parts: int, vectors: np.ndarray, last: np.ndarray, dots: np.ndarray) -> None:
    """Fill in `dots` for one part of the samples."""
    count, dim = vectors.shape[1] + last.shape[1], vectors.shape[2]
    x, turned, square = _padded(count, dim), _padded(dim, count)[:dim], _padded(count, count)
    for sample in range(*part_of(len(dots), part, parts)):
        _move(x, vectors, last, sample, True)
        for i in range(count):
            for d in range(U64(dim)):
                turned[d, U64(i)] = x[U64(i), d]
        _product(square, x, turned, True)
        at = address_of(dots) + sample * dots.strides[0]
        for i in range(count):
            copy_bytes(at, address_of(square) + i * square.strides[0] + 4 * (i + 1), 4 * (count - 1 - i))
            at += 4 * (count - 1 - i)


@kernel
def _backward(
    part: int,
    parts: int,
    vectors: np.ndarray,
    last: np.ndarray,
    upstream: np.ndarray,
    of_vectors: np.ndarray,
    of_last: np.ndarray,
) -> None:
    """Fill in the gradients of `vectors` and `last` for one part of the samples.

    A vector's gradient is the sum of the other vectors, each times the gradient of its dot product with this one.
    """
    count, dim = vectors.shape[1] + last.shape[1], vectors.shape[2]
    x, square, gradients = _padded(count, dim)[:count], _padded(count, count), _padded(count, dim)
    for sample in range(*part_of(len(upstream), part, parts)):
        _move(x, vectors, last, sample, True)
        at, given = U64(0), upstream[sample]
        for i in range(count):
            for j in range(U64(i + 1), U64(count)):
                square[i, j] = square[j, i] = given[at]
                at += U64(1)
        _product(gradients, square, x, False)
        _move(gradients, of_vectors, of_last, sample, False)
