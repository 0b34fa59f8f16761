"""Converts weights between float32 and the type that they are stored in."""

import numpy as np


def from_float32(weights: np.ndarray, dtype: str) -> np.ndarray:
    """Round float32 weights to `dtype`: to the nearest, ties to even. 16-bit weights come back as int16 bits."""
    if dtype == "float32":
        return weights
    if dtype == "float16":
        return weights.astype(np.float16).view(np.int16)
    bits = weights.view(np.uint32)
    return ((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16).astype(np.int16)


def to_float32(stored: np.ndarray, dtype: str) -> np.ndarray:
    """Convert weights that are stored as `dtype` to contiguous float32."""
    if dtype == "bfloat16":
        return (stored.astype(np.int32) << 16).view(np.float32)
    return stored.view(dtype).astype(np.float32, order="C")
