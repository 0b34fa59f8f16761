"""When to evaluate during training, and when that has stopped improving."""

from typing import Any

from ..config.schema import EvalConfig
from ..errors import InputError


class Stopping:
    """Schedules evaluations, and decides on early stopping from their results.

    Every rank has the same results, and so makes the same decisions. `done` is the last step that was trained. A run
    that has gone back to its best checkpoint has results from beyond that step.
    """

    def __init__(self, config: EvalConfig, results: list[dict[str, Any]], steps: range, done: int) -> None:
        self._config, self._steps, self.results = config, steps, results if config.patience else []
        if not self.is_over:
            self.results = [result for result in self.results if result["step"] <= done]

    def next_pause(self, done: int) -> int:
        """Return the first step after `done` that is evaluated, or else the run's last step."""
        every, last = self._config.every_steps, self._steps[-1]
        return min(done + every - (done + 1 - self._steps[0]) % every, last) if every else last

    def evaluates(self, step: int) -> bool:
        """Return whether the training loop evaluates after this step.

        Without early stopping, the last step is left out: it is evaluated once it has been saved.
        """
        return step == self.next_pause(step - 1) and (step < self._steps[-1] or self._config.patience is not None)

    def add(self, step: int, metrics: dict[str, Any]) -> bool:
        """Record an evaluation. Return whether its step needs a checkpoint, as the best or as the last."""
        if self._config.patience is None:
            return False
        name, best = self._config.metric, self.best
        if metrics[name] is None:
            raise InputError(f"eval.metric is {name}, which needs both labels in the eval data. Set it to logloss.")
        before = best and best["metrics"].get(name)
        gain = None if before is None else (metrics[name] - before) * (-1 if name == "logloss" else 1)
        better = gain is None or gain > self._config.min_gain
        self.results = [*self.results, {"step": step, "metrics": metrics, "best": better}]
        return better or self.is_over

    @property
    def best(self) -> dict[str, Any] | None:
        """The best result so far. None without early stopping, or before the first evaluation."""
        return next((result for result in reversed(self.results) if result["best"]), None)

    @property
    def is_over(self) -> bool:
        """Whether early stopping has ended the run: patience ran out, or the last step was evaluated."""
        if not (best := self.best) or self._config.patience is None:
            return False
        worse = len(self.results) - 1 - self.results.index(best)
        return worse >= self._config.patience or self.results[-1]["step"] >= self._steps[-1]
