"""Counts a bank's rows, as steps make them and as they expire."""

import numpy as np

from ..storage.layout import UNTRAINED
from ..system.memory import lazy_zeros
from .banks import Bank


class RowCounter:
    """Counts the live rows of each of a bank's tables.

    A row expires by its age alone, wherever it lies. So it is enough to know how many rows have each age.
    """

    def __init__(self, bank: Bank, tables: int) -> None:
        self.rows = np.zeros(tables, np.int64)
        self._own, self._lifetime = np.unique(bank.tables), bank.expire_after_steps
        self._by_step = lazy_zeros((self._lifetime or 0, len(self._own)), np.int64)

    def add(self, tables: np.ndarray, steps: np.ndarray, sign: int = 1) -> None:
        """Count rows of these tables that were last trained, or loaded, at these steps. A `sign` of -1 subtracts."""
        self.rows += sign * np.bincount(tables, minlength=len(self.rows))
        if self._lifetime:
            places = steps.astype(np.int64) % self._lifetime * len(self._own) + np.searchsorted(self._own, tables)
            np.add.at(self._by_step.reshape(-1), places, sign)

    def train(self, tables: np.ndarray, slots: np.ndarray, before: np.ndarray, step: int) -> None:
        """Update the counts for a step that has trained the rows in `slots`.

        `tables` has the table of every slot in the cache, and `before` the step that each of the trained rows had.
        """
        if not self._lifetime:
            self.add(tables[slots[before == UNTRAINED]], before)
            return
        self.add(tables[slots[before != UNTRAINED]], before[before != UNTRAINED], sign=-1)
        self.rows[self._own] -= self._by_step[step % self._lifetime]
        self._by_step[step % self._lifetime] = 0
        self.add(tables[slots], np.full(len(slots), step))
