"""A proposed config, with the reasons for it."""

from dataclasses import dataclass, field
from typing import Any


@dataclass
class Proposal:
    """A proposed config as plain values, with notes on its keys and the reason for each column that is left out."""

    tree: dict[str, Any]
    notes: dict[tuple[str, ...], str] = field(default_factory=dict)
    """The reason for each choice, by the parts of its dotted key."""
    left_out: dict[str, str] = field(default_factory=dict)
    sampled: int = 0
