"""How CPU kernels are compiled: cached on disk, and free of the GIL so that stages overlap."""

from collections.abc import Callable
from typing import Any

import numba


def _compiled(function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
    try:
        return numba.njit(cache=True, nogil=True, error_model="numpy", **options)(function)
    except RuntimeError:  # There is no folder that numba may write to.
        return numba.njit(nogil=True, error_model="numpy", **options)(function)


def kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compiles with IEEE arithmetic in the written order, so that results repeat bit for bit."""
    return _compiled(function)


def vector_kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    """May reorder sums, to use vector instructions. Results repeat on one kind of processor, as a BLAS's do."""
    return _compiled(function, fastmath={"reassoc", "contract", "nsz"})
