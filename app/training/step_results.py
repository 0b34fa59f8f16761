"""What each step's all-reduce found. With a GPU it is read a step late, so that the device never waits for the host."""

import math
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from torch import Tensor

from ..errors import EmbankError
from ..system.stopwatch import Stopwatch
from ..system.streams import Event, Stream


class Totals(NamedTuple):
    """The numbers that a step sums over all ranks. The three flags are above 0 if the first rank set them."""

    loss: Tensor | float
    square: Tensor | float
    """The squared norm of all gradients."""
    report: float
    save: float
    stop: float


@dataclass(frozen=True)
class _Pending:
    step: int
    samples: int
    totals: np.ndarray
    arrived: Event


class DivergedError(EmbankError):
    """The loss or the gradients' norm is no longer finite."""

    pass


class StepResults:
    """Copies each step's totals to the host, and hands them out `lag` steps later.

    Every rank must have the same `lag`, so that all act on the flags at the same step.
    """

    def __init__(self, stream: Stream, lag: int, stopwatch: Stopwatch) -> None:
        self._stream, self._lag, self._stopwatch = stream, lag, stopwatch
        self._pending = deque[_Pending]()

    def expect(self, step: int, samples: int, totals: Tensor) -> None:
        """Start to copy a step's totals from the device, without waiting for them."""
        arriving = self._stream.download(lambda: totals, np.empty(len(totals), np.float32))
        self._pending.append(_Pending(step, samples, arriving, self._stream.record_event()))

    def take(self, everything: bool) -> Iterator[tuple[int, Totals]]:
        """Yield the sample count and totals of each pending step but the last `lag`, or of `everything`.

        Once a step asks to save or stop, all later steps are yielded too. Raises DivergedError.
        """
        while len(self._pending) > (0 if everything else self._lag):
            pending = self._pending.popleft()
            with self._stopwatch.waiting_on("device"):
                pending.arrived.synchronize()
            totals = Totals(*pending.totals.tolist())
            if not math.isfinite(totals.loss) or not math.isfinite(totals.square):
                raise DivergedError(
                    f"Training diverged at step {pending.step}: the loss is {totals.loss} and the gradient norm is "
                    f"{math.sqrt(totals.square)}. Lower train.lr or embedding.lr, set train.clip_norm, or scale the "
                    "dense columns."
                )
            everything = everything or totals.save + totals.stop > 0
            yield pending.samples, totals
