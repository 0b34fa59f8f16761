"""Takes a rank's shares of steps through the pipeline, until their samples and rows are on the device."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager

from app.collectives import Channel, World
from app.data.reader import Share
from app.embedding.lookup import Lookup
from app.embedding.shard import Shard
from app.sharding.plan import Plan
from app.sharding.routing import Router
from app.training.inputs import Copier, Step
from app.training.pipeline import Pipeline


class Feed:
    def __init__(self, plan: Plan, shard: Shard, world: World) -> None:
        self._shard, self._streams, self._stopwatch = shard, shard.backend.streams, world.stopwatch
        self._lookahead = plan.config.storage.lookahead
        self._copier = Copier(plan, self._streams.batches)
        self._router = Router(plan, Channel(world, "route"))

    def for_training(self, shares: Iterable[Share]) -> AbstractContextManager[Iterator[Step]]:
        """The steps' rows are pinned in the cache."""
        return self._steps(shares, self._prefetch)

    def for_scoring(self, shares: Iterable[Share]) -> AbstractContextManager[Iterator[Step]]:
        """The steps get copies of their rows, and the shard stays as it is."""
        return self._steps(shares, self._look_up)

    @contextmanager
    def _steps(self, shares: Iterable[Share], fetch_rows: Callable[[Step], Step]) -> Iterator[Iterator[Step]]:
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
        routed = self._router.route(step.share.batch.ids, step.share.cut)
        step.lookups = [Lookup(self._shard.backend, bags) for bags in routed]
        step.ready.append(self._streams.ids.mark())
        return step

    def _prefetch(self, step: Step) -> Step:
        step.prefetched = self._shard.prefetch(step.share.step, step.lookups)
        step.ready.append(self._streams.rows.mark())
        return step

    def _look_up(self, step: Step) -> Step:
        self._shard.look_up(step.lookups)
        step.ready.append(self._streams.rows.mark())
        return step

    def _arrived(self, step: Step) -> Step:
        with self._stopwatch.waiting_on("prefetch"):
            loaded = [load.result() for load in step.prefetched.loads] if step.prefetched else []
        for mark in step.ready + loaded:
            self._streams.compute.wait(mark)
        return step
