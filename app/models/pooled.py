"""A model's pooled input."""

import torch
from torch import Tensor


class Pooled(dict[str, Tensor]):
    """A dict from each feature to its pooled vectors [samples, dim], all of them views of `stacked`.

    It spares the built-in models from stacking the vectors again.
    """

    def __init__(self, features: list[str], stacked: Tensor) -> None:
        super().__init__(zip(features, stacked.unbind(1), strict=True))
        self.stacked = stacked


def stack(pooled: dict[str, Tensor], features: list[str]) -> Tensor:
    """Stack the vectors of features that have one width: [samples, features, dim]."""
    if isinstance(pooled, Pooled) and list(pooled) == features:
        return pooled.stacked
    return torch.stack([pooled[feature] for feature in features], dim=1)


def concat_features(pooled: dict[str, Tensor], features: list[str]) -> Tensor:
    """Concatenate the features' vectors: [samples, the sum of their widths]."""
    if isinstance(pooled, Pooled):
        return stack(pooled, features).flatten(1)
    return torch.cat([pooled[feature] for feature in features], dim=1)
