"""Logs a run to MLflow from one background thread, so that a slow or absent server never holds up training."""

import logging
import os
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from app.config import Config
from app.tracking.events import Event
from app.tracking.series import Series, params_of
from app.uris import last_part, without_credentials

_BATCH_METRICS, _BATCH_PARAMS = 1000, 100  # MLflow's limits
_MAX_QUEUED = 500_000
_RETRY_SECONDS = 2
RUN_TAG = "embank.run"
_ENVIRONMENT = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    # The client would retry for minutes. This thread does the retrying, and can be told to stop.
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0",
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "20",
    "MLFLOW_LOGGING_LEVEL": "WARNING",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
}

log = logging.getLogger(__name__)


def configure_client() -> None:
    """Before MLflow is imported."""
    for name, value in _ENVIRONMENT.items():
        os.environ.setdefault(name, value)


class _GaveUpError(Exception):
    """The run is over, and the server is still not taking requests."""


class MlflowSink:
    """`run` finds the MLflow run again after a restart. `close` waits up to `patience` seconds for what is queued."""

    def __init__(self, config: Config, uri: str, run: str, patience: float = 60) -> None:
        configure_client()
        self.run_id: str | None = None
        self._config, self._uri, self._name, self._patience = config, uri, run, patience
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
        from mlflow.entities import Metric

        with suppress(_GaveUpError):
            client = self._retrying(lambda: MlflowClient(self._uri))
            run = self._retrying(lambda: self._open_run(client))
            self.run_id = run_id = run.info.run_id
            self._log_params(client, run)
            # A metric cannot be taken back, so steps that are trained again after a restart are not sent again.
            sent = self._retrying(lambda: _last_steps(client, run))
            while not self._closing.is_set() or self._queue:
                if len(self._queue) < _BATCH_METRICS:
                    self._closing.wait(1)
                batch: list[Metric] = []
                while self._queue and len(batch) < _BATCH_METRICS:
                    name, value, moment, step = self._queue.popleft()
                    if step > sent.get(name, 0):
                        sent[name] = step
                        batch.append(Metric(name, value, moment, step))
                if batch:
                    self._retrying(partial(client.log_batch, run_id, metrics=batch))
            self._retrying(lambda: client.set_terminated(run_id, self._status))

    def _open_run(self, client: Any) -> Any:
        name = self._config.mlflow.experiment
        experiment = client.get_experiment_by_name(name)
        experiment_id = experiment.experiment_id if experiment else client.create_experiment(name)
        for run in client.search_runs([experiment_id], f"tags.`{RUN_TAG}` = '{self._name}'", max_results=1):
            client.update_run(run.info.run_id, status="RUNNING")
            return run
        return client.create_run(experiment_id, tags={RUN_TAG: self._name}, run_name=last_part(self._config.run_dir))

    def _log_params(self, client: Any, run: Any) -> None:
        """A param cannot change, so the value that a resumed run has instead becomes a tag."""
        from mlflow.entities import Param, RunTag

        logged, items = run.data.params, list(params_of(self._config).items())
        for start in range(0, len(items), _BATCH_PARAMS):
            part = items[start : start + _BATCH_PARAMS]
            params = [Param(key, value) for key, value in part if key not in logged]
            tags = [
                RunTag(key, value) for key, value in part if run.data.tags.get(key, logged.get(key, value)) != value
            ]
            self._retrying(partial(client.log_batch, run.info.run_id, params=params, tags=tags))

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


def _last_steps(client: Any, run: Any) -> dict[str, int]:
    """Points are sent in the order of their steps, so no metric is ahead of the loss."""

    def last(name: str) -> int:
        return max((point.step for point in client.get_metric_history(run.info.run_id, name)), default=0)

    logged = run.data.metrics
    trained = last("train/loss") if logged else 0
    return {name: last(name) if name.startswith("eval/") else trained for name in logged}
