"""The row optimizers: the state that each keeps, and the numbers that one step's update needs."""

from dataclasses import dataclass

from app.config import EmbeddingConfig
from app.storage.layout import RowLayout


def state_width(optimizer: str, dim: int) -> int:
    """Numbers of state per row. Partial rowwise Adam keeps the row's second moment, then its first moments."""
    return {"sgd": 0, "rowwise_adagrad": 1, "partial_rowwise_adam": 1 + dim}[optimizer]


def row_layout(config: EmbeddingConfig, dim: int, frozen: bool = False) -> RowLayout:
    return RowLayout(dim, 0 if frozen else state_width(config.optimizer, dim), config.offload_optimizer_state)


@dataclass(frozen=True)
class Update:
    config: EmbeddingConfig
    step: int
    """The global step, from 1."""
    scale: float = 1.0
    """Multiplies the gradients first, to clip them."""

    @property
    def corrections(self) -> tuple[float, float]:
        """Adam's bias corrections of the first and second moments."""
        return 1 - self.config.beta1**self.step, 1 - self.config.beta2**self.step
