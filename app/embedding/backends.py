"""Chooses a device's back end, and tries a GPU's kernels against the reference before they are trusted."""

import logging
import os
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from ..errors import EmbankError
from .banks import Bank
from .cpu import CpuBackend
from .optimizers import Update
from .reference import DeviceBags, TorchBackend
from .tbe import has_fbgemm

_ROWS, _BAGS, _IDS = 40, 30, 150

log = logging.getLogger(__name__)


def choose_backend(device: torch.device, banks: Sequence[Bank]) -> TorchBackend:
    """Return the fastest back end that works on this device, for these banks."""
    if device.type == "cpu":
        has_fbgemm()  # Its import takes seconds, which should not fall in the first step.
        return CpuBackend()
    try:
        from .gpu import GpuBackend
    except ImportError as error:
        refuse_fallback("Triton did not load", error)
        log.warning("Triton did not load (%s), so torch's slower kernels update the rows. Install triton.", error)
        return TorchBackend(device)
    return with_checked_kernels(GpuBackend(device), banks)


def with_checked_kernels(backend: TorchBackend, banks: Sequence[Bank]) -> TorchBackend:
    """Return the back end, with the reference in place of each kernel that fails or disagrees for any of the banks."""
    reference = TorchBackend(backend.device)
    for kernel in ("pool", "accumulate", "update"):
        try:
            for bank in (bank for bank in banks if bank.features and (kernel == "pool" or not bank.frozen)):
                # Where two sums differ in their last bit, 16-bit rounding may go different ways.
                precision = max(1e-4, torch.finfo(getattr(torch, bank.layout.dtype)).eps)
                results = (_try(kernel, which, bank) for which in (backend, reference))
                torch.testing.assert_close(*results, rtol=precision, atol=1e-4)
        except Exception as error:
            refuse_fallback(f"This GPU's {kernel} kernel failed its start-up check", error)
            log.warning(
                "WARNING: this GPU's %s kernel failed its start-up check, so torch's slower one takes its place. "
                "Training is still correct. Please report this: %s: %s",
                *(kernel, type(error).__name__, " ".join(str(error).split())[:500]),
            )
            setattr(backend, kernel, getattr(reference, kernel))
    return backend


def refuse_fallback(problem: str, cause: Exception) -> None:
    """Raise if the environment forbids slower kernels, as it does in tests and benchmarks."""
    if os.environ.get("EMBANK_STRICT_KERNELS") == "1":
        raise EmbankError(f"{problem}, and EMBANK_STRICT_KERNELS is set. {type(cause).__name__}: {cause}") from cause


def _try(kernel: str, backend: TorchBackend, bank: Bank) -> list[Tensor]:
    """Run one of a back end's kernels on small, seeded inputs of the bank's layout, and return its outputs."""
    rng, layout, upload = np.random.default_rng(0), bank.layout, backend.streams.compute.upload

    def numbers(*shape: int) -> Tensor:
        return upload(rng.random(shape, np.float32))

    rows = numbers(_ROWS, layout.dim)
    if kernel == "update":
        weights, state = rows.to(getattr(torch, layout.dtype)), numbers(_ROWS, layout.state)
        slots = upload(rng.permutation(_ROWS)[:_BAGS])
        noise = None if layout.dtype == "float32" else upload(rng.integers(2**63, size=_BAGS))
        update = Update(bank.embedding, 3, numbers(1)[0], 0.1 / (bank.embedding.lr or 1), noise)
        backend.update(weights, state, slots, numbers(_BAGS, layout.dim) - 0.5, update)
        return [weights.float(), state]
    # Some bags are empty, and one row has half of the ids.
    offsets = upload(np.concatenate([[0, 0], np.sort(rng.integers(_IDS, size=_BAGS - 2)), [_IDS]]))
    indices = upload(rng.integers(-_ROWS, _ROWS, _IDS).clip(0))
    plain_and_weighted = [DeviceBags(offsets, indices, weights) for weights in (None, numbers(_IDS))]
    if kernel == "pool":
        return [backend.pool(rows, bags) for bags in plain_and_weighted]
    for bags in plain_and_weighted:
        backend.accumulate(rows, bags, numbers(_BAGS, layout.dim))
    return [rows]
