"""Records a few steps with torch's profiler, with the stages labelled on all of a rank's threads."""

import tempfile
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path

import torch
from torch.profiler import ProfilerActivity, _ExperimentalConfig, profile, record_function

from ..checkpoint.folder import Folder
from ..config import Config
from ..distributed.process_group import World
from ..tracking.events import Event, Traced

_FOLDER = "traces"


class Tracer:
    """A context manager that profiles `trace.steps` steps, and writes this rank's Chrome trace to `run.dir`.

    `left` has the steps of this attempt. If they are too few for `trace.after_steps`, the last steps are traced.
    """

    def __init__(
        self, config: Config, world: World, device: torch.device, left: range, emit: Callable[[Event], None]
    ) -> None:
        self._config, self._world, self._device, self._emit = config, world, device, emit
        skipped = max(min(config.trace.after_steps, len(left) - config.trace.steps), 0)
        self._steps = left[skipped:][: config.trace.steps]
        self._done = left.start - 1
        self._profiler: profile | None = None

    def __enter__(self) -> None:
        self.passed(self._done)

    def __exit__(self, kind: type | None, *_: object) -> None:
        if (profiler := self._stop()) and kind is None:
            self._write(profiler)

    def passed(self, step: int) -> None:
        """Note that this step has been trained, and start or stop the profiler if that is due."""
        self._done = step
        if self._steps and step == self._steps[0] - 1:
            self._start()
        elif self._steps and step == self._steps[-1] and (profiler := self._stop()):
            self._write(profiler)

    def _start(self) -> None:
        activities = [ProfilerActivity.CPU, *[ProfilerActivity.CUDA] * (self._device.type == "cuda")]
        with self._world.stopwatch.stage("trace"):
            every_thread = _ExperimentalConfig(profile_all_threads=True)
            self._profiler = profile(activities=activities, experimental_config=every_thread)
            self._profiler.start()
        self._world.stopwatch.label = record_function

    def _stop(self) -> profile | None:
        profiler, self._profiler = self._profiler, None
        if profiler:
            self._world.stopwatch.label = nullcontext
            with self._world.stopwatch.stage("trace"):
                profiler.stop()
        return profiler

    def _write(self, profiler: profile) -> None:
        folder = Folder(self._config.run_dir, self._config.cluster.timeout_seconds)
        name = f"{_FOLDER}/step-{self._steps[0]}-rank-{self._world.rank}.json"
        with self._world.stopwatch.stage("trace"), tempfile.TemporaryDirectory() as scratch:
            profiler.export_chrome_trace(path := f"{scratch}/trace.json")
            folder.write(name, Path(path).read_bytes(), durable=False)
        self._emit(Traced(self._steps[0], self._done, folder.show(_FOLDER)))
