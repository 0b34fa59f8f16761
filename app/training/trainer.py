"""Training and evaluation on one rank, which has a share of the samples, a shard of the rows, or both."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from app.collectives import Channel, World
from app.data.reader import Reader
from app.embedding.shard import Shard
from app.errors import EmbankError
from app.models.build import build_model
from app.sharding.plan import Plan
from app.sharding.routing import Router
from app.tracking.events import Evaluating
from app.training.checkpointing import Checkpointer, Host
from app.training.dense import DenseModel
from app.training.inputs import Copier, Step
from app.training.job import Job
from app.training.meter import Meter
from app.training.metrics import BinaryMetrics, combined
from app.training.pipeline import Pipeline
from app.training.preload import Preloader
from app.training.sparse import SparseModel

_EXTRAS = 5  # The loss, the row gradients' squared norm, and the first rank's three flags.


class Trainer:
    def __init__(self, job: Job, plan: Plan, shard: Shard, world: World, device: torch.device, host: Host) -> None:
        self.plan, self.shard = plan, shard
        self._job, self._config, self._world, self._device = job, job.config, world, device
        self._emit = host.emit if world.rank == 0 else lambda event: None
        self._channel, self._read_channel = Channel(world, "step"), Channel(world, "read")
        self._copier, self._router = Copier(plan, device), Router(plan, Channel(world, "route"))
        self.checkpointer = Checkpointer(job, plan, world, host, self._emit)
        self.meter = Meter(job.config, shard, world, self._channel, self._emit, self.checkpointer.history)
        self.dense, trainers = None, None
        if world.has_samples:
            trainers = Channel(replace(world, size=world.trainers), "dense") if world.shard_actors else self._channel
            self.dense = DenseModel(build_model(job.config), job.config, trainers, device, extras=_EXTRAS)
            self.checkpointer.restore_dense(self.dense)
        self._sparse = SparseModel(plan, self._channel, trainers, device)

    def train(self) -> bool:
        """Returns once the last step is in a checkpoint: True, or False if it was asked to stop sooner."""
        Preloader(self._job, self.plan, self.shard, self._channel, self.checkpointer).run(self._emit)
        reader = Reader(self._config, self._job.train, self._read_channel, training=True, done=self.meter.step)
        with self._pipeline(reader, self._prefetch, training=True) as pipeline:
            self.meter.start(reader.steps, pipeline.waits)
            self.checkpointer.start_clock()
            for step in pipeline:
                if not self._train_step(step, reader.steps):
                    self.shard.cancel()
                    break
        self.checkpointer.wait()
        return self.meter.step >= reader.steps

    def _train_step(self, step: Step, steps: int) -> bool:
        """Returns whether to go on."""
        assert step.prefetched is not None
        part = sum(self._accumulate(step, round_) for round_ in range(step.share.cut.rounds))
        row_square = self._sparse.reduce(step)
        flags = self.meter.is_due(), self.checkpointer.is_due(step.share.step), self.checkpointer.should_stop()
        (loss, rows, report, save, stop), dense = self._reduce([part, row_square, *flags])
        scale = self._clip(step.share.step, loss, math.sqrt(rows + dense))
        self.shard.update(step.prefetched, scale, self._config.embedding.schedule.factor(step.share.step, steps))
        if self.dense:
            self.dense.update(scale, self._config.train.lr * self._config.train.schedule.factor(step.share.step, steps))
        saving = bool(save or stop or step.share.step == steps)
        self.meter.record(step.share.cut.samples, loss, report=saving or report > 0)
        if saving:
            self.checkpointer.save(self.meter.history(), self.shard, self.dense)
        return not stop

    def _reduce(self, extras: list[Tensor | float]) -> tuple[list[float], float]:
        """Sums the dense gradients, and the extras with them. Returns those, and the gradients' squared norm."""
        if self.dense and not self._world.shard_actors:
            return self.dense.reduce(extras)
        # Shard actors have no use for the dense gradients, so the extras travel apart.
        square = self.dense.reduce([])[1] if self.dense else 0
        own = torch.tensor([*map(float, extras), square if self._world.rank == 0 else 0])
        *summed, square = self._channel.sum(own).tolist()
        return summed, square

    def _clip(self, step: int, loss: float, norm: float) -> float:
        """The factor for every gradient."""
        if not math.isfinite(loss) or not math.isfinite(norm):
            self.checkpointer.wait()
            raise EmbankError(
                f"Training diverged at step {step}: the loss is {loss} and the gradient norm is {norm}. "
                "Lower train.lr or embedding.lr, set train.clip_norm, or scale the dense columns."
            )
        limit = self._config.train.clip_norm
        return limit / norm if limit is not None and norm > limit else 1.0

    def _accumulate(self, step: Step, round_: int) -> Tensor:
        """Forward and backward for one micro-batch on each rank. Returns its part of the step's loss."""
        cut, rank = step.share.cut, self._channel.rank
        start, stop = cut.round_in_share(round_, rank)
        sums = [bank.requires_grad_() for bank in self._sparse.pool(step, round_)]
        loss = torch.zeros((), device=self._device)
        if self.dense and start < stop:
            self.dense.begin_micro_batch(step.share.step, round_ * self._world.trainers + rank)
            logits, labels = self._logits(step, round_, sums), step.labels[start:stop]
            loss = binary_cross_entropy_with_logits(logits, labels, reduction="sum") / (cut.samples * labels.shape[1])
            loss.backward()
            self.dense.end_micro_batch((stop - start) / cut.samples)
        self._sparse.accumulate(step, round_, sums)
        return loss.detach()

    @torch.no_grad()
    def evaluate(self) -> dict[str, Any] | None:
        """Scores `data.eval`. The first rank gets the metrics."""
        reader = Reader(self._config, self._job.eval, self._read_channel, training=False)
        metrics = [BinaryMetrics() for _ in self._config.data.labels]
        with self._pipeline(reader, self._look_up, training=False) as pipeline:
            for step in pipeline:
                for round_ in range(step.share.cut.rounds):
                    start, stop = step.share.cut.round_in_share(round_, self._channel.rank)
                    sums = self._sparse.pool(step, round_)
                    if start < stop:
                        logits = self._logits(step, round_, sums).float().cpu()
                        if not logits.isfinite().all():
                            raise EmbankError(
                                "The model gave a score that is not finite. Check data.eval's dense columns."
                            )
                        for label, metric in enumerate(metrics):
                            metric.add(logits[:, label].numpy(), step.share.batch.labels[start:stop, label])
                self._emit(Evaluating(step.share.step, reader.steps))
        each = [scores for metric in metrics if (scores := metric.compute(self._channel))]
        return combined(self._config.data.labels, each) if each else None

    def _logits(self, step: Step, round_: int, sums: list[Tensor]) -> Tensor:
        """[samples, labels]."""
        assert self.dense is not None
        dense = step.dense[slice(*step.share.cut.round_in_share(round_, self._channel.rank))]
        return self.dense.model(dense, self._sparse.by_feature(step, round_, sums)).reshape(len(dense), -1)

    @contextmanager
    def _pipeline(self, reader: Reader, fetch_rows: Callable[[Step], Step], training: bool) -> Iterator[Pipeline]:
        if self.dense:
            self.dense.model.train(training)
        stages: dict[str, Callable] = {"copy": self._copier, "route": self._route, "prefetch": fetch_rows}
        pipeline = Pipeline(reader, stages, self._config.storage.lookahead)
        try:
            with pipeline:
                yield pipeline
        except BaseException:
            self.shard.cancel()
            raise
        finally:
            pipeline.join()

    def _route(self, step: Step) -> Step:
        step.bags = self._router.route(step.share.batch.ids, step.share.cut)
        return step

    def _prefetch(self, step: Step) -> Step:
        step.prefetched = self.shard.prefetch(step.share.step, step.bags)
        step.lookups = step.prefetched.lookups
        return step

    def _look_up(self, step: Step) -> Step:
        step.lookups = self.shard.look_up(step.bags)
        return step
