"""Training and evaluation on one rank, which has a share of the samples, a shard of the rows, or both."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import islice
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from app.collectives import Channel, World
from app.data.reader import Reader, Share
from app.embedding.lookup import Lookup
from app.embedding.shard import Shard
from app.metrics.report import Metrics
from app.models.build import build_model
from app.sharding.plan import Plan
from app.sharding.routing import Router
from app.tracking.events import Evaluated, Evaluating
from app.training.checkpointing import Checkpointer, Host
from app.training.dense import DenseModel
from app.training.evaluation import score
from app.training.inputs import Copier, Step
from app.training.job import Job
from app.training.meter import Meter
from app.training.pipeline import Pipeline
from app.training.preload import Preloader
from app.training.sparse import SparseModel
from app.training.stopping import Stopping
from app.training.verdicts import DivergedError, Totals, Verdicts

_SQUARE = Totals._fields.index("square")


class Trainer:
    def __init__(self, job: Job, plan: Plan, shard: Shard, world: World, device: torch.device, host: Host) -> None:
        self.plan, self.shard = plan, shard
        self._job, self._config, self._world, self._device = job, job.config, world, device
        self._emit = host.emit if world.rank == 0 else lambda event: None
        self._channel, self._read_channel = Channel(world, "step"), Channel(world, "read")
        self._streams = streams = shard.backend.streams
        self._verdicts = Verdicts(streams.compute, lag=int(any(world.gpus)))
        self._copier, self._router = Copier(plan, streams.batches), Router(plan, Channel(world, "route"))
        self.checkpointer = Checkpointer(job, plan, world, host, self._emit)
        self.meter = Meter(job.config, shard, world, self._channel, self._emit, self.checkpointer.history)
        first, history = self.checkpointer.first_step + 1, self.checkpointer.history
        self._steps = range(first, first + job.config.train.steps(sum(group.rows for group in job.train)))
        self.stopping = Stopping(job.config.eval, history.evaluations, self._steps, history.step)
        self.dense, trainers = None, None
        if world.has_samples:
            trainers = Channel(replace(world, size=world.trainers), "dense") if world.shard_actors else self._channel
            self.dense = DenseModel(build_model(job.config), job.config, trainers, device, len(Totals._fields))
            self.checkpointer.restore_dense(self.dense)
        self._sparse = SparseModel(plan, self._channel, trainers, device)

    def train(self) -> bool:
        """Returns once the last step is in a checkpoint: True, or False if it was asked to stop sooner."""
        Preloader(self._job, self.plan, self.shard, self._channel, self.checkpointer).run(self._emit)
        done, first, waits = self.meter.step, self._steps.start - 1, dict[str, float]()
        shares = iter(Reader(self._config, self._job.train, self._read_channel, training=True, done=done, first=first))
        self.meter.start(self._steps[-1], waits)
        self.checkpointer.start_clock()
        going = True
        while going and not self._is_done():
            # The pipeline runs empty before an evaluation, so that no rows are on the move during it.
            stretch = islice(shares, self.stopping.next_pause(self.meter.step) - self.meter.step)
            with self._pipeline(stretch, self._prefetch, waits) as pipeline:
                if not (going := all(map(self._train_step, self._arrived(pipeline)))):
                    self.shard.cancel()
        self.checkpointer.wait()
        return self._is_done()

    def _is_done(self) -> bool:
        return self.meter.step >= self._steps[-1] or self.stopping.is_over

    def _train_step(self, step: Step) -> bool:
        """Returns whether to go on. Nothing here waits for the device."""
        assert step.prefetched is not None
        number, train, embedding = step.share.step, self._config.train, self._config.embedding
        progress = self._steps.index(number) + 1, len(self._steps)
        self.shard.begin(step.prefetched)
        loss = sum(self._accumulate(step, round_) for round_ in range(step.share.cut.rounds))
        flags = self.meter.is_due(), self.checkpointer.is_due(), self.checkpointer.should_stop()
        totals = self._reduce(Totals(loss, self._sparse.reduce(step), *flags))
        self._verdicts.expect(number, step.share.cut.samples, totals)
        scale = 1.0 if train.clip_norm is None else (train.clip_norm / totals[_SQUARE].sqrt()).clamp(max=1)
        self.shard.update(step.prefetched, scale, embedding.schedule.factor(*progress))
        if self.dense:
            self.dense.update(scale, train.lr * train.schedule.factor(*progress))
        return self._settle(number, save=number == self._steps[-1] or self.checkpointer.is_planned(number))

    def _reduce(self, own: Totals) -> Tensor:
        """Sums the dense gradients, and the totals with them."""
        if self.dense and not self._world.shard_actors:
            totals, square = self.dense.reduce(own)
            totals[_SQUARE].add_(square)
            return totals
        # Shard actors have no use for the dense gradients, so the totals travel apart.
        totals = torch.zeros(len(own), device=self._device)
        if self.dense:
            totals[_SQUARE].add_(self.dense.reduce([])[1], alpha=int(self._world.rank == 0))
        for total, part in zip(totals, own, strict=True):
            total.add_(part)
        return self._channel.sum(totals)

    def _settle(self, step: int, save: bool) -> bool:
        """Records the steps whose totals have arrived, and does what they ask. Returns whether to go on."""
        stop, evaluate = False, self.stopping.evaluates(step)
        try:
            for samples, totals in self._verdicts.take(everything=save or evaluate):
                stop = stop or totals.stop > 0
                save = save or stop or totals.save > 0
                pausing = (save or evaluate) and self.meter.step + 1 == step
                self.meter.record(samples, float(totals.loss), totals.report > 0 or pausing)
        except DivergedError:
            self.checkpointer.wait()
            raise
        if evaluate:
            self._emit(Evaluated(step, metrics := self.evaluate(last=False)))
            save = self.stopping.add(step, metrics) or save
        if save:
            history = replace(self.meter.history(), evaluations=self.stopping.results)
            self.checkpointer.save(history, self.shard, self.dense)
        return not stop

    def _accumulate(self, step: Step, round_: int) -> Tensor:
        """Forward and backward for one micro-batch on each rank. Returns its part of the step's loss."""
        cut, rank = step.share.cut, self._channel.rank
        start, stop = cut.round_in_share(round_, rank)
        sums = [bank.requires_grad_() for bank in self._sparse.pool(step, round_)]
        loss = torch.zeros((), device=self._device)
        if self.dense and start < stop:
            self.dense.begin_micro_batch(step.share.step, round_ * self._world.trainers + rank)
            logits, labels = self._logits(step, round_, sums), step.labels[start:stop]
            weights = None if step.weights is None else step.weights[start:stop]
            loss = binary_cross_entropy_with_logits(logits, labels, weights, reduction="sum")
            loss = loss / ((step.share.weight or 1) * labels.shape[1])
            loss.backward()
            self.dense.end_micro_batch((stop - start) / cut.samples)
        self._sparse.accumulate(step, round_, sums)
        return loss.detach()

    def evaluate(self, last: bool = True) -> dict[str, Any]:
        """A collective, which scores `data.eval`."""
        reader = Reader(self._config, self._job.eval, self._read_channel, training=False)
        metrics = Metrics(self._config.data, self._channel, self.shard.folder)

        def reported(pipeline: Pipeline) -> Iterator[Step]:
            for step in self._arrived(pipeline):
                yield step
                self._emit(Evaluating(step.share.step, reader.steps, last))

        with self._pipeline(reader, self._look_up) as pipeline:
            return score(reported(pipeline), self._sparse, self._logits, metrics, self._channel.rank)

    def _logits(self, step: Step, round_: int, sums: list[Tensor]) -> Tensor:
        assert self.dense is not None
        dense = step.dense[slice(*step.share.cut.round_in_share(round_, self._channel.rank))]
        return self.dense.logits(dense, self._sparse.by_feature(step, round_, sums))

    def _arrived(self, pipeline: Pipeline) -> Iterator[Step]:
        for step in pipeline:
            with pipeline.waiting_on("prefetch"):
                loaded = [load.result() for load in step.prefetched.loads] if step.prefetched else []
            for mark in step.ready + loaded:
                self._streams.compute.wait(mark)
            yield step

    @contextmanager
    def _pipeline(
        self, shares: Iterable[Share], fetch_rows: Callable[[Step], Step], waits: dict[str, float] | None = None
    ) -> Iterator[Pipeline]:
        if self.dense:
            self.dense.model.train(fetch_rows == self._prefetch)
        stages: dict[str, Callable] = {"copy": self._copier, "route": self._route, "prefetch": fetch_rows}
        pipeline = Pipeline(shares, stages, self._config.storage.lookahead, waits)
        try:
            with pipeline:
                yield pipeline
        except BaseException:
            self.shard.cancel()
            raise
        finally:
            pipeline.join()

    def _route(self, step: Step) -> Step:
        routed = self._router.route(step.share.batch.ids, step.share.cut)
        step.lookups = [Lookup(self.shard.backend, bags) for bags in routed]
        step.ready.append(self._streams.ids.mark())
        return step

    def _prefetch(self, step: Step) -> Step:
        step.prefetched = self.shard.prefetch(step.share.step, step.lookups)
        step.ready.append(self._streams.rows.mark())
        return step

    def _look_up(self, step: Step) -> Step:
        self.shard.look_up(step.lookups)
        step.ready.append(self._streams.rows.mark())
        return step
