"""A rank's loop over the steps, with the reports, evaluations and checkpoints between them."""

from dataclasses import replace
from itertools import islice
from typing import Any

import torch

from ..data.reader import Reader
from ..distributed.process_group import ProcessGroup, World
from ..embedding.shard import Shard
from ..engine.preload import Preloader
from ..metrics.report import Metrics
from ..sharding.plan import ShardingPlan
from ..tracking.events import Evaluated, Evaluating, Preloading
from .checkpointing import Checkpointer, TrainerHooks
from .feed import Feed, Step
from .job import Job
from .learner import Learner
from .meter import Meter
from .step_results import DivergedError, StepResults
from .stopping import Stopping
from .tracing import Tracer


class Trainer:
    """Trains a job on one rank. `outlook` is the planner's report, which the first rank alone has."""

    def __init__(
        self,
        job: Job,
        plan: ShardingPlan,
        outlook: dict[str, Any],
        shard: Shard,
        world: World,
        device: torch.device,
        hooks: TrainerHooks,
    ) -> None:
        self.plan, self.outlook, self.shard, self.world = plan, outlook, shard, world
        self._job, self._config, self._stage = job, job.config, world.stopwatch.stage
        self._emit = hooks.emit if world.rank == 0 else lambda event: None
        self._process_group, self._read_group = ProcessGroup(world, "step"), ProcessGroup(world, "read")
        self._step_results = StepResults(shard.backend.streams.compute, int(any(world.gpus)), world.stopwatch)
        self.checkpointer = Checkpointer(job, plan, world, hooks, self._emit)
        history, self._steps = self.checkpointer.history, job.steps(self.checkpointer.first_step)
        self.meter = Meter(job.config, shard, world, self._process_group, self._emit, history)
        self.stopping = Stopping(job.config.eval, history.evaluations, self._steps, history.step)
        self._tracer = Tracer(job.config, world, device, range(history.step + 1, self._steps.stop), self._emit)
        self.learner = Learner(job.config, plan, shard, world, self._process_group)
        self._feed = Feed(self.learner.sparse, world)
        if self.learner.dense:
            self.checkpointer.restore_dense(self.learner.dense)

    def train(self) -> bool:
        """Train until the last step is in a checkpoint, and return True. Return False if asked to stop sooner."""
        self._preload()
        done, first = self.meter.step, self._steps.start - 1
        batches = iter(Reader(self._config, self._job.train, self._read_group, training=True, done=done, first=first))
        self.meter.start(self._steps[-1])
        self.checkpointer.start_clock()
        self.learner.set_training(True)
        going = True
        with self._tracer:
            while going and not self._is_done():
                # The pipeline runs empty before an evaluation, so that no rows are on the move during it.
                stretch = islice(batches, self.stopping.next_pause(self.meter.step) - self.meter.step)
                with self._feed.for_training(stretch) as steps:
                    if not (going := all(map(self._train_step, steps))):
                        self.shard.cancel()
        with self._stage("checkpoint"):
            self.checkpointer.wait()
        return self._is_done()

    def evaluate(self, last: bool = True) -> dict[str, Any]:
        """Score `data.eval`, and return its metrics. It is a collective."""
        reader = Reader(self._config, self._job.eval, self._read_group, training=False)
        metrics = Metrics(self._config.data, self._process_group, self.shard.folder)
        self.learner.set_training(False)
        with self._stage("evaluate"), self._feed.for_scoring(reader) as steps:
            for step in steps:
                batch = step.local_batch.batch
                metrics.add(self.learner.score(step), batch.labels, batch.weights, batch.groups)
                self._emit(Evaluating(step.number, reader.steps, last))
            results = metrics.compute()
        self.learner.set_training(not last)
        return results

    def _preload(self) -> None:
        sources = self.checkpointer.saved_rows, self._job.pretrained, self._config.fitted.cell_rule
        preloader = Preloader(self.plan, self.shard, self._process_group, *sources)
        preloader.run(lambda done, total: self._emit(Preloading(done, total)), self.world.stopwatch)

    def _is_done(self) -> bool:
        return self.meter.step >= self._steps[-1] or self.stopping.is_over

    def _train_step(self, step: Step) -> bool:
        """Train a step, and return whether to go on."""
        number = step.number
        self._step_results.expect(number, step.layout.samples, self.learner.train(step, self._steps, self._flags))
        going = self._settle(number, save=number == self._steps[-1] or self.checkpointer.is_planned(number))
        self._tracer.passed(number)
        return going

    def _flags(self) -> tuple[bool, bool, bool]:
        return self.meter.is_due(), self.checkpointer.is_due(), self.checkpointer.should_stop()

    def _settle(self, step: int, save: bool) -> bool:
        """Record the steps whose totals have arrived, and do what they ask. Return whether to go on."""
        stop, evaluate = False, self.stopping.evaluates(step)
        try:
            for samples, totals in self._step_results.take(everything=save or evaluate):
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
            with self._stage("checkpoint"):
                history = replace(self.meter.history(), evaluations=self.stopping.results)
                self.checkpointer.save(history, self.shard, self.learner.dense)
        return not stop
