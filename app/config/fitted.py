"""What a run learns about its data before it trains. It is stored with each checkpoint, and used in scoring."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Fitted:
    widths: dict[str, int] = field(default_factory=dict)
    """Of the dense columns that are vectors."""
    signed_labels: list[str] = field(default_factory=list)
    """Those that say no with -1."""
    moments: dict[str, dict[str, list[float]]] = field(default_factory=dict)
    """The `mean` and `deviation` of each element of a standardised column."""
    boundaries: dict[str, list[float]] = field(default_factory=dict)
    """Of the tables whose buckets are quantiles."""
