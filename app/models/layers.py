"""Parts that the built-in models share."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .pooled import stack

_ONEDNN_FROM = 2**24  # Multiplications. Smaller products do not repay its set-up.
_HAS_ONEDNN = torch.backends.mkldnn.is_available() and hasattr(torch.ops.mkldnn, "_linear_pointwise")


def can_use_cpu_kernels(x: Tensor) -> bool:
    """Return whether a hand-picked CPU kernel may stand in for torch's own operators on this input."""
    plain = x.device.type == "cpu" and x.dtype == torch.float32
    return plain and not torch.compiler.is_compiling() and not torch.is_autocast_enabled("cpu")


class MLP(nn.Sequential):
    """Linear layers, each followed by a ReLU. `name` is the option that gave the sizes."""

    def __init__(self, name: str, inputs: int, hidden: Sequence[int]) -> None:
        if not isinstance(hidden, list | tuple) or not all(type(size) is int and size > 0 for size in hidden):
            raise ValueError(f"{name} is {hidden!r}. It must be a list of layer sizes, such as [256, 64]")
        pairs = itertools.pairwise([inputs, *hidden])
        super().__init__(*(layer for pair in pairs for layer in (nn.Linear(*pair), nn.ReLU(inplace=True))))
        self.outputs = hidden[-1] if hidden else inputs

    def forward(self, x: Tensor) -> Tensor:
        layers: list[Any] = list(self)
        for linear, relu in zip(layers[::2], layers[1::2], strict=True):
            fused = _HAS_ONEDNN and can_use_cpu_kernels(x) and len(x) * linear.weight.numel() >= _ONEDNN_FROM
            x = _LinearRelu.apply(x, linear.weight, linear.bias) if fused else relu(linear(x))
        return x


class _LinearRelu(torch.autograd.Function):
    """A linear layer and its ReLU, by oneDNN, which fuses the two and, unlike MKL, is as fast on any maker's CPU."""

    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        y = torch.ops.mkldnn._linear_pointwise(x, weight, bias, "relu", [], "")
        context.save_for_backward(x, weight, y)
        return y

    @staticmethod
    def backward(context: Any, upstream: Tensor) -> tuple[Tensor | None, Tensor, Tensor]:
        x, weight, y = context.saved_tensors
        passed = torch.ops.aten.threshold_backward(upstream, y, 0)
        of_x = None
        if context.needs_input_grad[0]:
            of_x = torch.ops.mkldnn._linear_pointwise(passed, weight.T, None, "none", [], "")
        return of_x, passed.T @ x, passed.sum(dim=0)


class Projections(nn.ModuleList):
    """A linear projection from each of `dims` to `width`, or the identity where the two are equal."""

    def __init__(self, dims: Sequence[int], width: int) -> None:
        super().__init__(nn.Identity() if dim == width else nn.Linear(dim, width, bias=False) for dim in dims)
        self._unchanged = [dim == width for dim in dims]

    def forward(self, pooled: dict[str, Tensor], features: list[str]) -> Tensor:
        """Project the features' vectors and stack them: [samples, features, width].

        The features take the first projections, so there may be more projections than features.
        """
        if all(self._unchanged[: len(features)]):
            return stack(pooled, features)
        return torch.stack([project(pooled[name]) for project, name in zip(self, features, strict=False)], dim=1)
