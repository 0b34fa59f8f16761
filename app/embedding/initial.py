"""A row's random draws: pure functions of the seed, the table's name and the id."""

import numpy as np
from torch import Tensor

from ..config import SparseConfig
from ..kernels.hashing import GOLDEN, U64, derive_seed, mix
from ..kernels.jit import kernel
from ..system.streams import Stream
from . import tensor_hashing


class Initializer:
    """Makes rows' first values, and the random bits for stochastic rounding. Any thread may call it."""

    def __init__(self, config: SparseConfig) -> None:
        self._seeds, self._noise_seeds = (
            np.array([derive_seed(config.seed, purpose, name) for name in config.tables], U64)
            for purpose in ("table", "rounding")
        )
        self._scale = config.embedding.init_scale

    def weights(self, tables: np.ndarray, ids: np.ndarray, dim: int) -> np.ndarray:
        """Return the rows' first values, uniform between plus and minus `init_scale`: float32 [rows, dim]."""
        return _uniform(self._seeds[tables] ^ ids.view(U64), dim, self._scale)

    def noise(self, tables: np.ndarray, ids: np.ndarray, step: int) -> np.ndarray:
        """Return the seed of each row's stochastic rounding in this step: int64 [rows]."""
        return _noise(self._noise_seeds[tables] ^ ids.view(U64), step)

    def device_noise(self, stream: Stream, tables: Tensor, ids: Tensor, step: int) -> Tensor:
        """Queue what `noise` computes, for keys that are on the device."""
        seeds, noise = stream.upload(self._noise_seeds.view(np.int64)), stream.allocate(len(ids), np.int64)
        mix, offset = tensor_hashing.mix, tensor_hashing.signed(step * int(GOLDEN))
        stream.run(lambda: noise.copy_(mix(mix(seeds[tables] ^ ids) + offset)))
        return noise


@kernel
def _uniform(keys: np.ndarray, dim: int, scale: float) -> np.ndarray:
    weights = np.empty((len(keys), dim), np.float32)
    for row in range(len(keys)):
        stream = mix(keys[row])
        for column in range(dim):
            draw = np.int32(mix(stream + U64(column + 1) * GOLDEN) >> U64(40))  # 24 bits
            weights[row, column] = ((draw + 0.5) / 2**23 - 1) * scale
    return weights


@kernel
def _noise(keys: np.ndarray, step: int) -> np.ndarray:
    noise = np.empty(len(keys), np.int64)
    for row in range(len(keys)):
        noise[row] = np.int64(mix(mix(keys[row]) + U64(step) * GOLDEN))
    return noise
