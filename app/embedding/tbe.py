"""Pooling by FBGEMM's table-batched embedding (TBE) operator."""

import functools
import logging
import sys

import torch
from torch import Tensor

from ..system.process import restoring_environment, restoring_logging
from .reference import DeviceBags

_SUM = 0  # FBGEMM's PoolingMode.SUM
_CUDA_MAX_DIM = 1024  # Some builds take 2,048.


@functools.cache
def has_fbgemm() -> bool:
    """Return whether FBGEMM loads. Its import leaves the process's logging and environment as they were."""
    try:
        with restoring_environment(), restoring_logging():
            # FBGEMM announces each of its libraries to the root logger, and gives that a handler if it has none.
            logging.root.setLevel(max(logging.root.level, logging.WARNING))
            import fbgemm_gpu  # noqa: F401 - registers the operators
    except (ImportError, OSError) as error:
        logging.getLogger(__name__).warning(
            "FBGEMM did not load (%s), so torch pools instead. The `cpu` and `gpu` extras install it.", error
        )
        return False
    return True


@functools.cache
def has_fbgemm_for(device_type: str) -> bool:
    """Return whether FBGEMM loads, and is a build that has kernels for this kind of device."""
    if not has_fbgemm():
        return False
    if device_type == "cuda" and sys.modules["fbgemm_gpu"].__variant__ == "cpu":
        logging.getLogger(__name__).warning(
            "This FBGEMM is the build for CPUs, from the `cpu` extra, so torch pools on the GPU. For FBGEMM's CUDA "
            "kernels, uninstall fbgemm-gpu-cpu and install the `gpu` extra."
        )
        return False
    return True


def cuda_can_pool(rows: Tensor) -> bool:
    """Return whether TBE's CUDA kernels can read these rows: they load four numbers at a time, aligned."""
    return rows.shape[1] % 4 == 0 and rows.shape[1] <= _CUDA_MAX_DIM and rows.data_ptr() % 16 == 0


def tbe_pool(rows: Tensor, bags: DeviceBags) -> Tensor:
    """Sum each bag's rows with TBE. The cache is one table to TBE, so one call pools all of a bank's tables."""
    count, dim = rows.shape
    ends = torch.arange(2, device=rows.device)  # Made there, since a copy to the device would wait for it.
    return torch.ops.fbgemm.dense_embedding_codegen_lookup_function(
        dev_weights=rows.view(-1),
        weights_offsets=ends[:1],
        D_offsets=ends.int() * dim,
        total_D=dim,
        max_D=dim,
        hash_size_cumsum=ends * count,
        total_hash_size_bits=count.bit_length(),
        indices=bags.indices,
        offsets=bags.offsets,
        pooling_mode=_SUM,
        indice_weights=bags.weights,
        feature_requires_grad=None,
    )
