"""What a planned run will miss, evict and store, worked out from the popularity of its rows."""

from dataclasses import dataclass

import numpy as np

from ..config import Config
from ..embedding.banks import Reuse, divide_cache
from ..sharding.plan import ShardingPlan
from ..storage.store import MAX_RECORDS_PER_ROW, MIN_SEGMENT_BYTES
from .profile import Profile

_FILL_STEPS = np.logspace(0, 10, 401)


@dataclass(frozen=True)
class Traffic:
    """One shard's cache traffic up to some step, in rows. Each array is [tables]."""

    misses: np.ndarray
    evictions: np.ndarray
    evicted_rows: np.ndarray
    """Distinct rows among the evictions."""
    cached_rows: np.ndarray


class Forecast:
    """Predicts the rows, cache traffic and disk use of the run that `config` describes. Arrays are [tables]."""

    def __init__(self, config: Config, plan: ShardingPlan, profile: Profile) -> None:
        self.config, self.plan, self.profile = config, plan, profile
        self.steps, self._batch = config.train.steps(profile.samples), min(config.train.batch_size, profile.samples)
        self.samples = min(self.steps * self._batch, profile.samples * config.train.epochs)
        layouts = {table: bank.layout for bank in plan.banks for table in bank.tables.tolist()}
        self.layouts = [layouts[table] for table in range(len(config.tables))]
        self.row_bytes, self.record_bytes, self.whole_bytes = np.array(
            [[layout.row_bytes, layout.record.itemsize, layout.whole.itemsize] for layout in self.layouts]
        ).T
        self.frozen = np.array([table.frozen for table in config.tables.values()])
        bulk = [(table.rows or 0) * bool(config.storage.bulk_init_chunk_size) for table in config.tables.values()]
        self.preloaded = np.maximum(np.array(bulk, float) * ~self.frozen, profile.pretrained)
        """Rows that are written to SSD before the first step."""
        self.used = profile.rows_by_rate(self.samples).sum(axis=1)
        """How many distinct rows the whole run looks up."""

    def rows(self, used: np.ndarray) -> np.ndarray:
        """Return how many rows of each table a checkpoint holds, if training looks up `used` distinct rows."""
        return np.maximum(used * ~self.frozen, self.profile.pretrained)

    def reuse(self, rank: int) -> Reuse:
        """Return how likely a step is to need each of this rank's rows, among those that the run ever uses."""
        rates, samples = self.profile.rates, min(self.samples, self.profile.samples)
        chances = np.minimum(np.expm1(-rates * self._batch) / np.expm1(-rates * samples), 1)
        return Reuse(chances, self.profile.rows_by_rate(samples) * self.plan.shares(rank)[:, None])

    def step_bytes(self, rank: int) -> float:
        """Return the bytes of cache that one step needs on this rank."""
        return self.profile.step_rows * self.plan.shares(rank) @ self.row_bytes

    def capacities(self, rank: int, cache_size: int) -> list[int]:
        """Return each bank's slots in a cache of `cache_size` bytes, enlarged if it cannot hold one step."""
        banks, rows = self.plan.banks_on(rank), self.profile.step_rows * self.plan.shares(rank)
        needed = [min(int(rows[np.unique(bank.tables)].sum()), bank.most_rows) for bank in banks]
        return divide_cache(max(cache_size, int(self.step_bytes(rank)) + 1), banks, needed, self.reuse(rank))

    def traffic(self, rank: int, cache_size: int, steps: float) -> Traffic:
        """Predict this rank's traffic over the first `steps` steps, with a cache of `cache_size` bytes."""
        totals, rows = np.zeros((4, len(self.layouts))), self.profile.popularity * self.plan.shares(rank)[:, None]
        rates, epoch = self.profile.rates * self._batch, self.profile.samples / self._batch
        for bank, capacity in zip(self.plan.banks_on(rank), self.capacities(rank, cache_size), strict=True):
            own = np.unique(bank.tables)
            totals[:, own] = _run_cache(rows[own], rates, capacity, steps, epoch)
        return Traffic(*totals)

    def ssd_bytes(self, rank: int, traffic: Traffic) -> np.ndarray:
        """Return the most bytes that each table takes under `storage.dir` on this rank."""
        preloaded = self.preloaded * self.plan.shares(rank)
        sizes = (preloaded + traffic.evictions * ~self.frozen) * self.record_bytes
        live = np.maximum(preloaded, traffic.evicted_rows * ~self.frozen) * self.record_bytes
        for bank in self.plan.banks_on(rank):  # Compaction looks at a bank as a whole.
            own = np.unique(bank.tables)
            if sizes[own].sum() > (most := MAX_RECORDS_PER_ROW * live[own].sum() + MIN_SEGMENT_BYTES):
                sizes[own] = most * live[own] / max(live[own].sum(), 1)
        return sizes


def _popular_share(rows: np.ndarray, capacity: int) -> np.ndarray:
    """Return the fraction of each group that a cache of the most popular rows holds. The last is most popular."""
    more_popular = np.cumsum(rows[::-1])[::-1] - rows
    return np.clip((capacity - more_popular) / (rows + 1e-9), 0, 1)


def _run_cache(rows: np.ndarray, rates: np.ndarray, capacity: int, steps: float, epoch: float) -> np.ndarray:
    """Model one bank's cache, and return the fields of `Traffic` as [4, tables].

    `rows[table, k]` rows are each used `rates[k]` times a step, and the rates ascend. `epoch` is in steps.

    Once it is full, the cache misses halfway between an LRU cache and a cache of the most popular rows. An LRU cache
    keeps a row for as long as it took to fill (Che's approximation).
    """
    every, first_epoch = rows.sum(axis=0), min(steps, epoch)
    fill = float(np.interp(capacity, -np.expm1(-rates * _FILL_STEPS[:, None]) @ every, _FILL_STEPS, right=np.inf))
    first_uses = rows @ -np.expm1(-rates * min(fill, first_epoch))
    if fill >= first_epoch:
        return np.stack([first_uses, 0 * first_uses, 0 * first_uses, first_uses])
    # Later epochs repeat the first's rows, some of which the cache still has.
    full_steps = first_epoch - fill + (steps - first_epoch) * (1 - (fill / epoch) ** 2 / 2)
    cached = (_popular_share(every, capacity) - np.expm1(-rates * fill)) / 2
    misses = -np.expm1(-rates) * (1 - cached) * full_steps
    evicted = -np.expm1(-np.minimum(misses, rates * first_epoch))
    return np.stack([first_uses + rows @ misses, rows @ misses, rows @ evicted, rows @ cached])
