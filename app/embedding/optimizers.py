"""The row optimizers, as cases of one rule: the state that each keeps, and the numbers that an update needs.

second = keep_second * second + take_second * g²      one number a row (the mean of g²), or one a column
first = keep_first * first + take_first * g           without it, g itself
w = shrink * w - rate * first / (sqrt(second / correction) + eps)
"""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from ..config import EmbeddingConfig
from ..storage.layout import RowLayout


def moment_sizes(optimizer: str, dim: int) -> tuple[int, int]:
    """Return how many second and first moments a row keeps. Its state holds them in that order."""
    return {
        "sgd": (0, 0),
        "rowwise_adagrad": (1, 0),
        "adagrad": (dim, 0),
        "partial_rowwise_adam": (1, dim),
        "adam": (dim, dim),
    }[optimizer]


def row_layout(config: EmbeddingConfig, dim: int, frozen: bool = False) -> RowLayout:
    """Return the layout of a table's rows. A frozen table keeps no optimizer state."""
    state = 0 if frozen else sum(moment_sizes(config.optimizer, dim))
    return RowLayout(dim, state, config.offload_optimizer_state, config.dtype)


class Coefficients(NamedTuple):
    """The constants of the rule at the top of this module, for one step."""

    rate: float
    shrink: float
    eps: float
    keep_second: float = 1
    take_second: float = 1
    correction: float = 1
    keep_first: float = 0
    take_first: float = 1


@dataclass(frozen=True)
class Update:
    """What one optimizer step needs to know, beside the rows and their gradients."""

    config: EmbeddingConfig
    step: int
    """The global step, from 1."""
    scale: Tensor | float = 1.0
    """Multiplies the gradients first, to clip them."""
    lr_factor: float = 1.0
    noise: Tensor | None = None
    """For 16-bit rows: int64 [rows], from which each draws its rounding."""

    @property
    def coefficients(self) -> Coefficients:
        config, lr = self.config, self.config.lr * self.lr_factor
        plain = Coefficients(lr, 1 - lr * config.weight_decay, config.eps)
        if not config.optimizer.endswith("adam"):
            return plain
        return plain._replace(
            rate=lr / (1 - config.beta1**self.step),
            keep_second=config.beta2,
            take_second=1 - config.beta2,
            correction=1 - config.beta2**self.step,
            keep_first=config.beta1,
            take_first=1 - config.beta1,
        )
