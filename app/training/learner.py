"""What a step computes on one rank, which has some of the samples, a shard of the rows, or both."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from ..config import Config
from ..distributed.process_group import ProcessGroup, World
from ..embedding.shard import Shard
from ..engine.sparse import SparseEngine
from ..models.build import build_model
from ..sharding.plan import ShardingPlan
from .dense import DenseModel
from .feed import Step
from .step_results import Totals

_SQUARE = Totals._fields.index("square")


class Learner:
    """Trains and scores steps on one rank, with the `sparse` engine and the `dense` model.

    The constructor is a collective. A shard actor has no samples, so its `dense` is None.
    """

    def __init__(
        self, config: Config, plan: ShardingPlan, shard: Shard, world: World, process_group: ProcessGroup
    ) -> None:
        self._config, self._device = config.train, shard.backend.device
        self._world, self._process_group = world, process_group
        self.dense, trainers = None, None
        if world.has_samples:
            trainers = process_group
            if world.shard_actors:
                trainers = ProcessGroup(replace(world, size=world.trainers), "dense")
            model, extras = build_model(config), len(Totals._fields)
            self.dense = DenseModel(model, config.train, config.run.seed, trainers, self._device, extras)
        self.sparse = SparseEngine(plan, shard, process_group, trainers)

    def train(self, step: Step, run: range, flags: Callable[[], tuple[bool, bool, bool]]) -> Tensor:
        """Train one of the steps in `run`, and return its Totals, with the `flags`. Nothing waits for the device."""
        stage, train, embedding = self._world.stopwatch.stage, self._config, self.sparse.plan.config.embedding
        progress = run.index(step.number) + 1, len(run)

        self.sparse.begin(step)
        loss = torch.zeros((), device=self._device)
        for micro_batch in range(step.num_micro_batches):
            with stage("pool"):
                sums = [bank.requires_grad_() for bank in self.sparse.pool(step, micro_batch)]
            with stage("dense"):
                loss += self._forward_and_backward(step, micro_batch, sums)
            with stage("accumulate"):
                self.sparse.accumulate(step, micro_batch, [bank.grad for bank in sums])

        with stage("update"):
            self.sparse.reduce(step)
            totals = self._reduce(Totals(loss, self.sparse.squared_norm(step), *flags()))
            scale = 1.0 if train.clip_norm is None else (train.clip_norm / totals[_SQUARE].sqrt()).clamp(max=1)
            self.sparse.update(step, scale, embedding.schedule.factor(*progress))
            if self.dense:
                self.dense.update(scale, train.lr * train.schedule.factor(*progress))
        return totals

    @torch.no_grad()
    def score(self, step: Step) -> np.ndarray:
        """Return the logits of this rank's samples. It changes nothing."""
        logits = np.empty_like(step.local_batch.batch.labels)
        for micro_batch in range(step.num_micro_batches):
            start, stop = step.layout.range_in_local_batch(micro_batch, self._world.rank)
            sums = self.sparse.pool(step, micro_batch)
            if start < stop:
                logits[start:stop] = self._logits(step, micro_batch, sums).cpu().numpy()
        return logits

    def set_training(self, training: bool) -> None:
        """Put the dense model in training or evaluation mode."""
        if self.dense:
            self.dense.model.train(training)

    def _forward_and_backward(self, step: Step, micro_batch: int, sums: list[Tensor]) -> Tensor | float:
        """Run the dense model, and return the micro-batch's part of the step's loss."""
        layout, rank = step.layout, self._world.rank
        start, stop = layout.range_in_local_batch(micro_batch, rank)
        if not self.dense or start == stop:
            return 0.0
        self.dense.begin_micro_batch(step.number, micro_batch * self._world.trainers + rank)
        logits, labels = self._logits(step, micro_batch, sums), step.labels[start:stop]
        weights = None if step.weights is None else step.weights[start:stop]
        loss = binary_cross_entropy_with_logits(logits, labels, weights, reduction="sum")
        loss = loss / ((step.local_batch.weight or 1) * labels.shape[1])
        loss.backward()
        self.dense.end_micro_batch((stop - start) / layout.samples)
        return loss.detach()

    def _logits(self, step: Step, micro_batch: int, sums: list[Tensor]) -> Tensor:
        assert self.dense is not None
        dense = step.dense[slice(*step.layout.range_in_local_batch(micro_batch, self._world.rank))]
        return self.dense.logits(dense, self.sparse.by_feature(step, micro_batch, sums))

    def _reduce(self, own: Totals) -> Tensor:
        """All-reduce the dense gradients, and the totals with them."""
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
        return self._process_group.all_reduce(totals)
