"""A row's first value: a pure function of the seed, the table's name, the id and the column."""

import numpy as np

from app.config import Config
from app.hashing import GOLDEN, U64, derive_seed, mix
from app.jit import kernel


class Initializer:
    def __init__(self, config: Config) -> None:
        self._seeds = np.array([derive_seed(config.run.seed, "table", name) for name in config.tables], U64)
        self._scale = config.embedding.init_scale

    def weights(self, tables: np.ndarray, ids: np.ndarray, dim: int) -> np.ndarray:
        return _uniform(self._seeds[tables] ^ ids.view(U64), dim, self._scale)


@kernel
def _uniform(keys: np.ndarray, dim: int, scale: float) -> np.ndarray:
    weights = np.empty((len(keys), dim), np.float32)
    for row in range(len(keys)):
        stream = mix(keys[row])
        for column in range(dim):
            draw = np.int32(mix(stream + U64(column + 1) * GOLDEN) >> U64(40))  # 24 bits
            weights[row, column] = ((draw + 0.5) / 2**23 - 1) * scale
    return weights
