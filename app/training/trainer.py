"""A rank's loop over the steps, with the reports, evaluations and checkpoints between them."""

from dataclasses import replace
from itertools import islice
from typing import Any

import torch

from ..data.reader import Reader
from ..distributed.process_group import ProcessGroup, World
from ..embedding.shard import Shard
from ..metrics.report import Metrics
from ..sharding.plan import ShardingPlan
from ..tracking.events import Evaluated, Evaluating
from .checkpointing import Checkpointer, TrainerHooks
from .feed import Feed
from .inputs import Step
from .job import Job
from .learner import Learner
from .meter import Meter
from .preload import Preloader
from .step_results import DivergedError, StepResults
from .stopping import Stopping
from .tracing import Tracer


class Trainer:
    """`outlook` is the planner's report, which the first rank alone has."""

    def __init__(
        self,
        job: Job,
        plan: ShardingPlan,
        outlook: dict[str, Any],
        shard: Shard,
        world: World,
        device: torch.device,
        host: TrainerHooks,
    ) -> None:
        self.plan, self.outlook, self.shard, self.world = plan, outlook, shard, world
        self._job, self._config, self._stage = job, job.config, world.stopwatch.stage
        self._emit = host.emit if world.rank == 0 else lambda event: None
        self._process_group, self._read_group = ProcessGroup(world, "step"), ProcessGroup(world, "read")
        self._feed = Feed(plan, shard, world)
        self._step_results = StepResults(shard.backend.streams.compute, int(any(world.gpus)), world.stopwatch)
        self.checkpointer = Checkpointer(job, plan, world, host, self._emit)
        history, self._steps = self.checkpointer.history, job.steps(self.checkpointer.first_step)
        self.meter = Meter(job.config, shard, world, self._process_group, self._emit, history)
        self.stopping = Stopping(job.config.eval, history.evaluations, self._steps, history.step)
        self._tracer = Tracer(job.config, world, device, range(history.step + 1, self._steps.stop), self._emit)
        self.learner = Learner(plan, shard, world, self._process_group, device)
        if self.learner.dense:
            self.checkpointer.restore_dense(self.learner.dense)

    def train(self) -> bool:
        """Returns once the last step is in a checkpoint: True, or False if it was asked to stop sooner."""
        preloader = Preloader(self._job, self.plan, self.shard, self._process_group, self.checkpointer)
        preloader.run(self._emit, self.world.stopwatch)
        done, first = self.meter.step, self._steps.start - 1
        shares = iter(Reader(self._config, self._job.train, self._read_group, training=True, done=done, first=first))
        self.meter.start(self._steps[-1])
        self.checkpointer.start_clock()
        self.learner.set_training(True)
        going = True
        with self._tracer:
            while going and not self._is_done():
                # The pipeline runs empty before an evaluation, so that no rows are on the move during it.
                stretch = islice(shares, self.stopping.next_pause(self.meter.step) - self.meter.step)
                with self._feed.for_training(stretch) as steps:
                    if not (going := all(map(self._train_step, steps))):
                        self.shard.cancel()
        with self._stage("checkpoint"):
            self.checkpointer.wait()
        return self._is_done()

    def evaluate(self, last: bool = True) -> dict[str, Any]:
        """A collective, which scores `data.eval`."""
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

    def _is_done(self) -> bool:
        return self.meter.step >= self._steps[-1] or self.stopping.is_over

    def _train_step(self, step: Step) -> bool:
        """Returns whether to go on."""
        number = step.number
        self._step_results.expect(number, step.layout.samples, self.learner.train(step, self._steps, self._flags))
        going = self._settle(number, save=number == self._steps[-1] or self.checkpointer.is_planned(number))
        self._tracer.passed(number)
        return going

    def _flags(self) -> tuple[bool, bool, bool]:
        return self.meter.is_due(), self.checkpointer.is_due(), self.checkpointer.should_stop()

    def _settle(self, step: int, save: bool) -> bool:
        """Records the steps whose totals have arrived, and does what they ask. Returns whether to go on."""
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
