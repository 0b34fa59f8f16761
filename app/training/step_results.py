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
    """Sums over all ranks. The flags are the first rank's."""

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
    pass


class StepResults:
    """Every rank must have the same `lag`, to act on the flags at the same step."""

    def __init__(self, stream: Stream, lag: int, stopwatch: Stopwatch) -> None:
        self._stream, self._lag, self._stopwatch = stream, lag, stopwatch
        self._pending = deque[_Pending]()

    def expect(self, step: int, samples: int, totals: Tensor) -> None:
        arriving = self._stream.download(lambda: totals, np.empty(len(totals), np.float32))
        self._pending.append(_Pending(step, samples, arriving, self._stream.record_event()))

    def take(self, everything: bool) -> Iterator[tuple[int, Totals]]:
        """Each step's samples and totals. Once a step asks for a checkpoint, all later ones follow it."""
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
