"""A proposed config, with the reasons for it."""

from dataclasses import dataclass, field
from typing import Any


@dataclass
class Proposal:
    tree: dict[str, Any]
    notes: dict[tuple[str, ...], str] = field(default_factory=dict)
    """Why, by key."""
    left_out: dict[str, str] = field(default_factory=dict)
    sampled: int = 0
