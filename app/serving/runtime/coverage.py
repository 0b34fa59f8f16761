"""Counts how many of each table's ids have a row. Ids that are spelled otherwise than in training have none."""

import logging
from dataclasses import dataclass, field

import numpy as np

_FEW = 0.02

log = logging.getLogger(__name__)


@dataclass
class Coverage:
    """For each table, how many of the ids that were scored have a row. An id counts each time that it occurs."""

    counts: dict[str, np.ndarray] = field(default_factory=dict)
    """For each table, the ids that have a row, and all ids."""

    def add(self, other: "Coverage") -> None:
        for name, counts in other.counts.items():
            self.counts[name] = self.counts.get(name, 0) + counts

    @property
    def shares(self) -> dict[str, float | None]:
        """Each table's share of ids that have a row, or None if it was given no id."""
        return {name: float(known / total) if total else None for name, (known, total) in self.counts.items()}

    def report(self) -> None:
        """Log every table's share, and warn of the tables that add next to nothing to the scores."""
        shown = (f"{name} {'(no ids)' if share is None else f'{share:.1%}'}" for name, share in self.shares.items())
        log.info("Ids that have a row: %s.", ", ".join(shown))
        for name, (known, total) in self.counts.items():
            if not total:
                log.warning("Warning: the data has no id for the table %r. Check that its columns are filled.", name)
            elif known < _FEW * total:
                log.warning(
                    "Warning: the table %r has a row for %s of the data's %s ids, so it adds next to nothing to the "
                    "scores. Check that its columns hold the same kind of ids as in training, spelled alike.",
                    *(name, f"{known:,}", f"{total:,}"),
                )
