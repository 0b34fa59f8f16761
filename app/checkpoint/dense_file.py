"""A checkpoint's dense file: safetensors named `model/NAME` and `optimizer/KEY/NAME`."""

import safetensors.torch
from torch import Tensor

_MODEL = "model/"


def split_dense(content: bytes) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """Decode a dense file into the model's state dict, and the optimizer's tensors under their names in the file."""
    tensors = safetensors.torch.load(content)
    weights = {name.removeprefix(_MODEL): tensor for name, tensor in tensors.items() if name.startswith(_MODEL)}
    return weights, {name: tensor for name, tensor in tensors.items() if not name.startswith(_MODEL)}


def join_dense(weights: dict[str, Tensor], of_optimizer: dict[str, Tensor]) -> bytes:
    """Encode the model's state dict and the optimizer's tensors as a dense file."""
    tensors = {_MODEL + name: tensor for name, tensor in weights.items()} | of_optimizer
    # Copies, since safetensors refuses tensors that share memory, as tied weights do.
    return safetensors.torch.save({name: x.to("cpu", copy=True).contiguous() for name, x in tensors.items()})
