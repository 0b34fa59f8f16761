"""A checkpoint's dense file: safetensors named `model/NAME` and `optimizer/KEY/NAME`.

The format is written here, so that training needs no package for it: the length of a JSON header, the header, and the
tensors' bytes.
"""

import json

import torch
from torch import Tensor

_MODEL = "model/"
_DTYPES = {
    "BOOL": torch.bool,
    "BF16": torch.bfloat16,
    "C64": torch.complex64,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    **{f"F{bits}": getattr(torch, f"float{bits}") for bits in (16, 32, 64)},
    **{f"I{bits}": getattr(torch, f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"U{bits}": getattr(torch, f"uint{bits}") for bits in (8, 16, 32, 64)},
}
_DTYPE_NAMES = {dtype: name for name, dtype in _DTYPES.items()}


def split_dense(content: bytes) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """Decode a dense file into the model's state dict, and the optimizer's tensors under their names in the file."""
    tensors = _decode(content)
    weights = {name.removeprefix(_MODEL): tensor for name, tensor in tensors.items() if name.startswith(_MODEL)}
    return weights, {name: tensor for name, tensor in tensors.items() if not name.startswith(_MODEL)}


def join_dense(weights: dict[str, Tensor], of_optimizer: dict[str, Tensor]) -> bytes:
    """Encode the model's state dict and the optimizer's tensors as a dense file."""
    return _encode({_MODEL + name: tensor for name, tensor in weights.items()} | of_optimizer)


def _encode(tensors: dict[str, Tensor]) -> bytes:
    header, parts, start = {}, [], 0
    # The widest types go first, so that every tensor is aligned.
    for name, tensor in sorted(tensors.items(), key=lambda item: (-item[1].element_size(), item[0])):
        stop = start + tensor.nbytes
        header[name] = {"dtype": _DTYPE_NAMES[tensor.dtype], "shape": tensor.shape, "data_offsets": (start, stop)}
        flat = torch.empty(tensor.numel(), dtype=tensor.dtype, device="cpu")
        flat.view(tensor.shape).copy_(tensor.detach())
        parts.append(flat.view(torch.uint8).numpy().data)
        start = stop
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return b"".join([len(text).to_bytes(8, "little"), text, *parts])


def _decode(content: bytes) -> dict[str, Tensor]:
    body, tensors = 8 + int.from_bytes(content[:8], "little"), {}
    for name, entry in json.loads(content[8:body]).items():
        start, stop = entry["data_offsets"]
        flat = torch.empty(stop - start, dtype=torch.uint8, device="cpu")
        flat.numpy()[:] = memoryview(content)[body + start : body + stop]
        tensors[name] = flat.view(_DTYPES[entry["dtype"]]).view(entry["shape"])
    return tensors
