"""Seeded stochastic rounding to 16 bits, without which small updates would be lost."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..config.tables import LARGEST_WEIGHT
from ..kernels.hashing import GOLDEN, U64, mix
from ..kernels.jit import kernel
from . import tensor_hashing


class FloatFormat(NamedTuple):
    """The numbers that a 16-bit type can hold, in terms of float32's biased exponents."""

    mantissa_bits: int
    least_exponent: int
    """The exponent below which the numbers are evenly spaced."""
    largest: float


GRIDS = {
    torch.float16: FloatFormat(10, 113, LARGEST_WEIGHT["float16"]),
    torch.bfloat16: FloatFormat(7, 8, LARGEST_WEIGHT["bfloat16"]),
}


def round_tensor(rows: Tensor, noise: Tensor, grid: FloatFormat) -> Tensor:
    """Round float32 `rows` [rows, dim] stochastically to the grid, with a seed for each row in `noise`.

    Each number moves to a neighbour on the grid, with the chances that keep its expected value.
    """
    exponents = ((rows.view(torch.int32) >> 23) & 255).clamp(min=grid.least_exponent)
    spacing = ((exponents - grid.mantissa_bits) << 23).view(torch.float32)
    columns = torch.arange(1, rows.shape[1] + 1, device=rows.device)
    bits = tensor_hashing.mix(noise[:, None] + columns * tensor_hashing.signed(GOLDEN))
    draws, units = tensor_hashing.shifted(bits, 40).float() / 2**24, rows / spacing
    below = units.floor()
    return ((below + (draws < units - below)) * spacing).clamp(-grid.largest, grid.largest)


@kernel
def round_array(rows: np.ndarray, noise: np.ndarray, grid: FloatFormat) -> None:
    """Round NumPy rows in place, just as `round_tensor` rounds a tensor."""
    largest = np.float32(grid.largest)
    for i in range(len(rows)):
        row, stream = rows[i], U64(noise[i])
        for column in range(len(row)):
            exponent = max(int(np.float32(row[column]).view(np.int32) >> 23) & 255, grid.least_exponent)
            spacing = np.int32((exponent - grid.mantissa_bits) << 23).view(np.float32)
            draw = np.float32(np.int32(mix(stream + U64(column + 1) * GOLDEN) >> U64(40))) / np.float32(2**24)
            units = row[column] / spacing
            below = np.floor(units)
            row[column] = min(max((below + np.float32(draw < units - below)) * spacing, -largest), largest)
