"""How a learning rate changes over a run."""

import math
from dataclasses import dataclass
from typing import Literal

from ..errors import InputError
from .fields import setting


@dataclass(frozen=True)
class Schedule:
    """A learning rate schedule: a linear warm-up, a hold, and a decay."""

    warmup_steps: int = setting("The rate rises in even steps, and is `lr` at this one.", 0, least=0)
    decay: Literal["none", "linear", "quadratic", "cosine"] = setting("How it falls afterwards.", "none")
    hold_steps: int = setting("Steps at `lr` between the warm-up and the decay.", 0, least=0)
    decay_steps: int | None = setting("How long the decay takes. Default: the rest of the run.", None, least=1)
    final: float = setting("The share of `lr` that is left after the decay.", 0.0, least=0, most=1)

    def check(self, key: str) -> None:
        """Raise InputError if settings of the decay are given without a decay. `key` is the schedule's own."""
        if self.decay == "none" and (self.hold_steps or self.decay_steps or self.final):
            raise InputError(f"{key}.hold_steps, decay_steps and final need {key}.decay. Set it, or remove them.")

    def factor(self, step: int, steps: int) -> float:
        """Return the factor on `lr` at this step, in a run of `steps` steps. Steps count from 1."""
        if step <= self.warmup_steps:
            return step / self.warmup_steps
        start = self.warmup_steps + self.hold_steps
        done = min(max(step - 1 - start, 0) / (self.decay_steps or max(steps - start, 1)), 1)
        if self.decay == "none":
            return 1
        left = {"linear": 1 - done, "quadratic": (1 - done) ** 2, "cosine": (1 + math.cos(math.pi * done)) / 2}
        return self.final + (1 - self.final) * left[self.decay]
