"""The plain torch back end. It runs on any device, and defines what the faster ones must compute."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from app.embedding.optimizers import Update


@dataclass(frozen=True)
class DeviceBags:
    """Bags on the device: bag `b` is `offsets[b]:offsets[b + 1]` of the other tensors."""

    offsets: Tensor  # int64 [bags + 1], from 0
    indices: Tensor  # int64 [ids]: rows of the tensor that is read or added to
    weights: Tensor | None  # float32 [ids]


class TorchBackend:
    def __init__(self, device: torch.device) -> None:
        self.device = device

    def tensor(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(self.device)

    def allocate(self, rows: int, width: int) -> Tensor:
        return torch.empty(rows, width, device=self.device)

    def read_rows(self, source: Tensor, slots: np.ndarray, values: np.ndarray) -> None:
        values[:] = source[self.tensor(slots)].cpu().numpy()

    def write_rows(self, target: Tensor, slots: np.ndarray, values: np.ndarray) -> None:
        target[self.tensor(slots)] = self.tensor(np.ascontiguousarray(values))

    def pool(self, rows: Tensor, bags: DeviceBags) -> Tensor:
        """Each bag's weighted sum: [bags, dim]."""
        return torch.nn.functional.embedding_bag(
            bags.indices, rows, bags.offsets, mode="sum", per_sample_weights=bags.weights, include_last_offset=True
        )

    def accumulate(self, gradients: Tensor, bags: DeviceBags, pooled_gradients: Tensor) -> None:
        """Adds each bag's gradient to those of its rows."""
        spread = pooled_gradients.repeat_interleave(bags.offsets.diff(), dim=0, output_size=len(bags.indices))
        if bags.weights is not None:
            spread *= bags.weights[:, None]
        # Each device has one operator that adds in a fixed order.
        if self.device.type == "cpu":
            gradients.index_add_(0, bags.indices, spread)
        else:
            gradients.index_put_((bags.indices,), spread, accumulate=True)

    def update(self, weights: Tensor, state: Tensor, slots: Tensor, gradients: Tensor, update: Update) -> None:
        """Applies `gradients[i]` to the row in `slots[i]`. The slots are distinct."""
        config, direction = update.config, gradients * update.scale
        if config.optimizer != "sgd":
            moments, square = state[slots], direction.square().mean(dim=1, keepdim=True)
            if config.optimizer == "rowwise_adagrad":
                moments += square
                direction = direction / (moments.sqrt() + config.eps)
            else:
                second, first = moments[:, :1], moments[:, 1:]
                second.mul_(config.beta2).add_(square, alpha=1 - config.beta2)
                first.mul_(config.beta1).add_(direction, alpha=1 - config.beta1)
                first_correction, second_correction = update.corrections
                direction = first / first_correction / ((second / second_correction).sqrt() + config.eps)
            state[slots] = moments
        weights[slots] -= config.lr * direction
