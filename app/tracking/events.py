"""What the first rank tells the driver."""

from dataclasses import dataclass
from typing import Protocol


@dataclass(frozen=True)
class Preloading:
    rows: int
    total: int


@dataclass(frozen=True)
class Progress:
    """Everything is a total since training began, except `losses`."""

    step: int
    steps: int
    samples: int
    seconds: float
    losses: list[float]
    """One for each step since the last report."""
    waits: dict[str, float]
    """Seconds waited on each pipeline stage, as a mean over the ranks."""
    tables: dict[str, dict[str, int]]


@dataclass(frozen=True)
class Evaluating:
    step: int
    steps: int


@dataclass(frozen=True)
class Summary:
    steps: int
    samples: int
    loss: float
    samples_per_second: float
    eval: dict[str, float | None] | None
    restarts: int
    world_sizes: list[int]
    tables: dict[str, dict[str, int]]


Event = Preloading | Progress | Evaluating | Summary


class Sink(Protocol):
    def send(self, event: Event) -> None: ...

    def close(self, status: str) -> None:
        """`status` is FINISHED, FAILED or KILLED."""


def hit_rate(counts: dict[str, int]) -> float | None:
    used = counts["cache_hits"] + counts["cache_misses"]
    return counts["cache_hits"] / used if used else None
