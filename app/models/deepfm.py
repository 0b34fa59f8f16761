"""DeepFM: the sum of a linear term, a factorisation machine and an MLP, over the same vectors."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from .layers import MLP, Projections
from .pooled import concat_features


class DeepFM(nn.Module):
    """The DeepFM model, whose fields are the pooled features and one projection of the dense columns.

    An id's first-order weight is a linear function of its row, so that it needs no table of its own.

    The dense columns, and vectors of other widths, are projected to the widest table's for the factorisation machine.
    Each label weighs the machine's columns in its own way, starting from their plain sum.
    """

    def __init__(
        self, dense_dim: int, feature_dims: dict[str, int], top: Sequence[int] = (512, 256), *, labels: int = 1
    ) -> None:
        super().__init__()
        self.features, width = list(feature_dims), max(feature_dims.values())
        self.projections = Projections(list(feature_dims.values()), width)
        self.dense_field = nn.Linear(dense_dim, width, bias=False) if dense_dim else None
        inputs = dense_dim + sum(feature_dims.values())
        self.linear = nn.Linear(inputs, labels, bias=False)
        self.pairs = nn.Parameter(torch.ones(width, labels))
        self.top = MLP("top", inputs, top)
        self.output = nn.Linear(self.top.outputs, labels)

    def forward(self, dense: Tensor, pooled: dict[str, Tensor]) -> Tensor:
        """Return logits [samples], or [samples, labels], from `dense` [samples, dense_dim] and the pooled vectors."""
        stacked = self.projections(pooled, self.features)
        if self.dense_field is not None:
            stacked = torch.cat([stacked, self.dense_field(dense)[:, None]], dim=1)
        products = (stacked.sum(dim=1).square() - stacked.square().sum(dim=1)) / 2  # Summed over all pairs of fields.
        flat = torch.cat([dense, concat_features(pooled, self.features)], dim=1)
        return (self.linear(flat) + products @ self.pairs + self.output(self.top(flat))).squeeze(1)
