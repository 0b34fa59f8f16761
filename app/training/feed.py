"""Takes a rank's shares of steps through the pipeline, until their samples and rows are on the device."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager

from ..data.reader import LocalBatch
from ..distributed.process_group import ProcessGroup, World
from ..embedding.lookup import Lookup
from ..embedding.shard import Shard
from ..sharding.input_dist import InputDist
from ..sharding.plan import ShardingPlan
from .inputs import Copier, Step
from .pipeline import Pipeline


class Feed:
    def __init__(self, plan: ShardingPlan, shard: Shard, world: World) -> None:
        self._shard, self._streams, self._stopwatch = shard, shard.backend.streams, world.stopwatch
        self._lookahead = plan.config.storage.lookahead
        self._copier = Copier(plan, self._streams.batches)
        self._input_dist = InputDist(plan, ProcessGroup(world, "route"))

    def for_training(self, shares: Iterable[LocalBatch]) -> AbstractContextManager[Iterator[Step]]:
        """The steps' rows are pinned in the cache."""
        return self._steps(shares, self._prefetch)

    def for_scoring(self, shares: Iterable[LocalBatch]) -> AbstractContextManager[Iterator[Step]]:
        """The steps get copies of their rows, and the shard stays as it is."""
        return self._steps(shares, self._look_up)

    @contextmanager
    def _steps(self, shares: Iterable[LocalBatch], fetch_rows: Callable[[Step], Step]) -> Iterator[Iterator[Step]]:
        stages: dict[str, Callable] = {"copy": self._copier, "route": self._route, "prefetch": fetch_rows}
        pipeline = Pipeline(shares, stages, self._lookahead, self._stopwatch)
        try:
            with pipeline:
                yield map(self._arrived, pipeline)
        except BaseException:
            self._shard.cancel()
            raise
        finally:
            pipeline.join()

    def _route(self, step: Step) -> Step:
        routed = self._input_dist.route(step.local_batch.batch.ids, step.layout)
        step.lookups = [Lookup(self._shard.backend, bags) for bags in routed]
        step.ready.append(self._streams.ids.record_event())
        return step

    def _prefetch(self, step: Step) -> Step:
        step.prefetched = self._shard.prefetch(step.number, step.lookups)
        step.ready.append(self._streams.rows.record_event())
        return step

    def _look_up(self, step: Step) -> Step:
        self._shard.look_up(step.lookups)
        step.ready.append(self._streams.rows.record_event())
        return step

    def _arrived(self, step: Step) -> Step:
        with self._stopwatch.waiting_on("prefetch"):
            loaded = [load.result() for load in step.prefetched.loads] if step.prefetched else []
        for mark in step.ready + loaded:
            self._streams.compute.wait_event(mark)
        return step
