"""Logs a run to MLflow from one background thread, so that a slow or absent server never holds up training."""

import logging
import os
import threading
import time
from collections import deque
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from app.config import Config
from app.tracking.events import Event
from app.tracking.series import Series, params_of, without_credentials

_BATCH_METRICS, _BATCH_PARAMS = 1000, 100  # MLflow's limits
_MAX_QUEUED = 500_000
_RETRY_SECONDS = 2
_ENVIRONMENT = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    # The client would retry for minutes. This thread does the retrying, and can be told to stop.
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0",
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "20",
    "MLFLOW_LOGGING_LEVEL": "WARNING",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
}

log = logging.getLogger(__name__)


class _GaveUpError(Exception):
    """The run is over, and the server is still not taking requests."""


class MlflowSink:
    """`close` waits up to `patience` seconds for what is still queued."""

    def __init__(self, config: Config, uri: str, patience: float = 60) -> None:
        for name, value in _ENVIRONMENT.items():
            os.environ.setdefault(name, value)
        self.run_id: str | None = None
        self._config, self._uri, self._patience = config, uri, patience
        self._series = Series(config.mlflow.every_seconds)
        self._queue: deque[tuple[str, float, int, int]] = deque(maxlen=_MAX_QUEUED)
        self._status = ""
        self._closing = threading.Event()
        self._failing = False
        self._thread = threading.Thread(target=self._run, name="mlflow", daemon=True)
        self._thread.start()

    def send(self, event: Event) -> None:
        now = int(time.time() * 1000)
        self._queue.extend((name, value, now, step) for name, value, step in self._series.points(event))

    def close(self, status: str) -> None:
        self._status = status
        self._closing.set()
        self._thread.join(self._patience)
        if self._thread.is_alive() or self._failing:
            log.warning("MLflow at %s did not get all of this run's metrics.", without_credentials(self._uri))

    def _run(self) -> None:
        from mlflow import MlflowClient
        from mlflow.entities import Metric, Param

        try:
            client = self._retrying(lambda: MlflowClient(self._uri))
            self.run_id = run_id = self._retrying(lambda: self._create_run(client))
            params = [Param(*item) for item in params_of(self._config).items()]
            for start in range(0, len(params), _BATCH_PARAMS):
                self._retrying(partial(client.log_batch, run_id, params=params[start : start + _BATCH_PARAMS]))
            while not self._closing.is_set() or self._queue:
                if len(self._queue) < _BATCH_METRICS:
                    self._closing.wait(1)
                if batch := [Metric(*self._queue.popleft()) for _ in range(min(len(self._queue), _BATCH_METRICS))]:
                    self._retrying(partial(client.log_batch, run_id, metrics=batch))
            self._retrying(lambda: client.set_terminated(run_id, self._status))
        except _GaveUpError:
            pass

    def _create_run(self, client: Any) -> str:
        name = self._config.mlflow.experiment
        experiment = client.get_experiment_by_name(name)
        experiment_id = experiment.experiment_id if experiment else client.create_experiment(name)
        return client.create_run(experiment_id, run_name=Path(self._config.run_dir).name).info.run_id

    def _retrying(self, request: Callable[[], Any]) -> Any:
        while True:
            last_try = self._closing.is_set()
            try:
                result = request()
            except Exception as error:
                if not self._failing:
                    reason = without_credentials(f"{self._uri}: {error}".splitlines()[0])
                    log.warning("Cannot log to MLflow at %.400s. Metrics are queued until it answers.", reason)
                self._failing = True
                if last_try:
                    raise _GaveUpError from None
                self._closing.wait(_RETRY_SECONDS)
            else:
                self._failing = False
                return result
