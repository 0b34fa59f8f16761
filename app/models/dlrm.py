"""DLRM: an MLP over the dense columns, dot products between all vectors, and an MLP on top."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from app.models.layers import mlp, projections


class DLRM(nn.Module):
    """Vectors narrower or wider than the widest table are projected to its width before the dot products.

    The top MLP reads the dot products and the bottom MLP's output. With no dense columns there is no
    bottom MLP, and it reads the pooled vectors in its place.
    """

    pairs: Tensor

    def __init__(
        self,
        dense_dim: int,
        feature_dims: dict[str, int],
        bottom: Sequence[int] = (256, 64),
        top: Sequence[int] = (512, 256),
        *,
        labels: int = 1,
    ) -> None:
        super().__init__()
        self.features, width = list(feature_dims), max(feature_dims.values())
        self.bottom = mlp("bottom", dense_dim, bottom) if dense_dim else None
        direct = [dense_dim, *bottom][-1] if dense_dim else sum(feature_dims.values())
        dims = [*feature_dims.values(), *([direct] if dense_dim else [])]
        self.projections = projections(dims, width)
        first, second = torch.triu_indices(len(dims), len(dims), offset=1)
        self.register_buffer("pairs", first * len(dims) + second, persistent=False)
        self.top = mlp("top", direct + len(first), top)
        self.output = nn.Linear([direct + len(first), *top][-1], labels)

    def forward(self, dense: Tensor, pooled: dict[str, Tensor]) -> Tensor:
        vectors = [pooled[feature] for feature in self.features]
        if self.bottom is None:
            direct = torch.cat(vectors, dim=1)
        else:
            direct = self.bottom(dense)
            vectors.append(direct)
        stacked = torch.stack([project(x) for project, x in zip(self.projections, vectors, strict=True)], dim=1)
        dots = torch.bmm(stacked, stacked.transpose(1, 2)).flatten(1).index_select(1, self.pairs)
        return self.output(self.top(torch.cat([direct, dots], dim=1))).squeeze(1)
