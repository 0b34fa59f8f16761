"""The hashes of `kernels.hashing` for tensors on any device, in the signed 64-bit arithmetic that torch has."""

import numpy as np
from torch import Tensor

from ..kernels.hashing import GOLDEN, MIX_FIRST, MIX_SECOND


def signed(number: np.uint64 | int) -> int:
    """Return the int64 that has the number's lowest 64 bits."""
    return (int(number) + 2**63) % 2**64 - 2**63


def shifted(x: Tensor, bits: int) -> Tensor:
    """Shift to the right, bringing in zeros."""
    return (x >> bits) & (2 ** (64 - bits) - 1)


def mix(x: Tensor) -> Tensor:
    """Apply SplitMix64's finaliser."""
    x = (x ^ shifted(x, 30)) * signed(MIX_FIRST)
    x = (x ^ shifted(x, 27)) * signed(MIX_SECOND)
    return x ^ shifted(x, 31)


def hash_keys(tables: Tensor, ids: Tensor) -> Tensor:
    """Return the upper 63 bits of each row's `hash_key`."""
    return shifted(mix(ids + tables.long() * signed(GOLDEN)), 1)
