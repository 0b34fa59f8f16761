"""What a run learns about its data before it trains. It is stored with each checkpoint, and used in scoring."""

from dataclasses import dataclass, field
from typing import Any

CELL_RULE = 2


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
    cell_rule: int = CELL_RULE
    """The version of the way from a cell to its ids and numbers. A model keeps the one that it was first trained by."""

    @staticmethod
    def from_stored(fields: dict[str, Any]) -> "Fitted":
        """Reads it from a checkpoint or an export. Those that name no rule were trained by the first."""
        return Fitted(**{"cell_rule": 1} | fields)
