"""Parts that the built-in models share."""

import itertools
from collections.abc import Sequence

from torch import nn


def mlp(name: str, inputs: int, hidden: Sequence[int]) -> nn.Sequential:
    """`name` is the option that gave the sizes."""
    if not isinstance(hidden, list | tuple) or not all(type(size) is int and size > 0 for size in hidden):
        raise ValueError(f"{name} is {hidden!r}. It must be a list of layer sizes, such as [256, 64]")
    pairs = itertools.pairwise([inputs, *hidden])
    return nn.Sequential(*(layer for pair in pairs for layer in (nn.Linear(*pair), nn.ReLU(inplace=True))))


def projections(dims: Sequence[int], width: int) -> nn.ModuleList:
    """Brings vectors to one width."""
    return nn.ModuleList(nn.Identity() if dim == width else nn.Linear(dim, width, bias=False) for dim in dims)
