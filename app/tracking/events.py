"""What the first rank tells the driver."""

from dataclasses import dataclass, field
from typing import Any, Protocol


@dataclass(frozen=True)
class Started:
    """An attempt begins, from the checkpoint of `step`, or from nothing at step 0."""

    step: int
    samples: int
    losses: list[float]
    """Of the steps up to `step`."""
    tables: dict[str, dict[str, int]]
    workers: list[dict[str, Any]]
    shards: list[dict[str, Any]]
    placement: dict[str, dict[str, Any]] = field(default_factory=dict)
    """Each table's `sharding` and `ranks`."""
    first_step: int = 0
    """Of the checkpoint that the run was warm-started from."""


@dataclass(frozen=True)
class Saved:
    step: int
    manifest: str
    new_bytes: int
    seconds: float


@dataclass(frozen=True)
class Preloading:
    rows: int
    total: int


@dataclass(frozen=True)
class Progress:
    """Counts are totals of the run. Seconds are this attempt's."""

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
    last: bool = True
    """Whether training is over."""


@dataclass(frozen=True)
class Evaluated:
    step: int
    metrics: dict[str, Any]


@dataclass(frozen=True)
class Summary:
    steps: int
    samples: int
    loss: float
    samples_per_second: float
    eval: dict[str, Any] | None
    restarts: int
    world_sizes: list[int]
    tables: dict[str, dict[str, int]]
    skipped_rows: int = 0
    stopped_at: int = 0
    """The last step that was trained. With early stopping, `steps` is the best."""


Event = Started | Saved | Preloading | Progress | Evaluating | Evaluated | Summary


class Sink(Protocol):
    def send(self, event: Event) -> None: ...

    def close(self, status: str) -> None:
        """`status` is FINISHED, FAILED or KILLED."""


def hit_rate(counts: dict[str, int], tier: str = "") -> float | None:
    """`tier` is "host_" for the second cache."""
    hits, misses = (counts.get(f"{tier}cache_{outcome}", 0) for outcome in ("hits", "misses"))
    return hits / (hits + misses) if hits + misses else None
