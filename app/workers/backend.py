"""What Ray Train's controller runs for us. It imports this module, which therefore imports nothing heavy of ours."""

import sys
from dataclasses import dataclass
from typing import Any

from ray.train.backend import Backend
from ray.train.torch import TorchConfig
from ray.train.v2._internal.execution.failure_handling import DefaultFailurePolicy, FailureDecision

from app.errors import TransientError


@dataclass
class OwnProcessGroups(TorchConfig):
    """Ranks make their own process groups, one for each thread, so Ray Train's default one is left out."""

    @property
    def backend_cls(self) -> type[Backend]:
        return Backend


class RunFailedError(Exception):
    """Raised by a worker when another attempt would fail too, so that Ray Train records the run as failed."""


class RetryUnlessFailed(DefaultFailurePolicy):
    """Says in one line why the workers restart. Ray Train's own log files have the tracebacks."""

    def make_decision(self, training_failed_error: Any) -> FailureDecision:
        causes = list(getattr(training_failed_error, "worker_failures", {}).values())
        if any(isinstance(cause, RunFailedError) for cause in causes):
            return FailureDecision.RAISE
        # A TransientError is usually what the others make of one rank's end.
        for cause in sorted(causes, key=lambda cause: isinstance(cause, TransientError))[:1]:
            line = str(cause).strip().partition("\n")[0]
            print(f"Restarting from the last checkpoint. {line:.300}", file=sys.stderr)
        return super().make_decision(training_failed_error)
