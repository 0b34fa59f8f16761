"""Writes rows to SSD before the first step, in chunks: restored or pretrained rows, then bulk init."""

import time
from collections.abc import Callable, Iterator

import numpy as np
import torch

from ..checkpoint.restore import restore_counters, restore_rows
from ..data.pretrained import read_pretrained
from ..distributed.process_group import ProcessGroup
from ..embedding.cache import Cache
from ..embedding.shard import Shard
from ..errors import InputError
from ..kernels.hashing import partitions_of
from ..sharding.plan import ShardingPlan
from ..storage.layout import UNTRAINED
from ..storage.precision import narrow
from ..system.stopwatch import Stopwatch
from ..tracking.events import Preloading
from .checkpointing import Checkpointer
from .job import Job

_DEFAULT_CHUNK_BYTES = 16 * 2**20
_REPORT_SECONDS = 0.5


class Preloader:
    def __init__(
        self, job: Job, plan: ShardingPlan, shard: Shard, process_group: ProcessGroup, checkpointer: Checkpointer
    ) -> None:
        self._checkpointer = checkpointer
        self._job, self._plan, self._shard, self._process_group = job, plan, shard, process_group
        self._tables = list(job.config.tables.items())
        self._bulk_bytes = job.config.storage.bulk_init_chunk_size

    def run(self, report: Callable[[Preloading], None], stopwatch: Stopwatch) -> None:
        """Ranks meet twice a second to add up their progress, so that none waits long for another."""
        for cache in self._shard.caches:
            cache.expire(self._checkpointer.history.step)
        if origin := self._checkpointer.origin:
            restore_counters(origin, self._plan, self._process_group.rank, self._shard)
        total = sum(map(self._rows_to_write, range(len(self._tables))))
        if not total:
            return
        chunks, written, working = self._chunks(), 0, True
        while working:
            deadline = time.monotonic() + _REPORT_SECONDS
            with stopwatch.stage("preload"):
                while (rows := next(chunks, None)) is not None:
                    written += rows
                    if time.monotonic() > deadline:
                        break
                done, working = self._process_group.all_reduce(torch.tensor([written, rows is not None])).tolist()
            report(Preloading(done, total))

    def _owns(self, table: int, ids: np.ndarray) -> np.ndarray:
        rank = self._process_group.rank
        return self._plan.places[table].owners(rank)[partitions_of(ids)] == rank

    def _bulk_rows(self, number: int) -> int:
        table = self._tables[number][1]
        return table.rows or 0 if self._bulk_bytes and not table.frozen else 0

    def _rows_to_write(self, number: int) -> int:
        name = self._tables[number][0]
        if name in self._checkpointer.history.tables:
            return max(self._checkpointer.history.tables[name]["rows"], self._bulk_rows(number))
        return max(sum(group.rows for group in self._job.pretrained.get(name, [])), self._bulk_rows(number))

    def _chunks(self) -> Iterator[int]:
        if origin := self._checkpointer.origin:
            yield from restore_rows(origin, self._plan, self._process_group.rank, self._shard)
        for cache in self._shard.caches:
            chunk = max(1, (self._bulk_bytes or _DEFAULT_CHUNK_BYTES) // cache.bank.layout.row_bytes)
            for number in np.unique(cache.bank.tables).tolist():
                if self._tables[number][0] not in self._checkpointer.history.tables:
                    yield from self._load(cache, number, chunk)
                yield from self._initialise(cache, number, chunk)

    def _load(self, cache: Cache, number: int, chunk: int) -> Iterator[int]:
        name, table = self._tables[number]
        for all_ids, weights in read_pretrained(name, self._job.config, self._job.pretrained.get(name, []), chunk):
            mine = self._owns(number, all_ids)
            ids = all_ids[mine]
            tables, ordered = np.full(len(ids), number, np.int32), np.sort(ids)
            repeated = [*ids[cache.store.holds(tables, ids)], *ordered[1:][ordered[1:] == ordered[:-1]]]
            if repeated:
                raise InputError(
                    f"{table.init_from} has the id {repeated[0]} more than once. Keep one row for each id."
                )
            _write(cache, tables, ids, weights[mine], step := self._checkpointer.first_step)
            cache.census.add(tables, np.full(len(ids), step))
            yield len(ids) * (cache in self._shard.own_caches)

    def _initialise(self, cache: Cache, number: int, chunk: int) -> Iterator[int]:
        rows = self._bulk_rows(number)
        for start in range(0, rows, chunk):
            ids = np.arange(start, min(start + chunk, rows))
            ids = ids[self._owns(number, ids)]
            tables = np.full(len(ids), number, np.int32)
            ids = ids[~cache.store.holds(tables, ids)]
            tables = tables[: len(ids)]
            _write(cache, tables, ids, self._shard.initializer.weights(tables, ids, cache.bank.layout.dim), UNTRAINED)
            yield len(ids) * (cache in self._shard.own_caches)


def _write(cache: Cache, tables: np.ndarray, ids: np.ndarray, weights: np.ndarray, step: int) -> None:
    """The optimizer state starts at zero."""
    records = cache.bank.layout.blank(tables, ids)
    records["step"], records["weights"] = step, narrow(weights, cache.bank.layout.dtype)
    cache.store.write(records)
