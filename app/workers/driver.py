"""`embank train` on the driver: check everything, train on Ray, and record the result."""

import logging
import os
import shlex
import sys
import tempfile
from pathlib import Path

from app.config import Config
from app.storage.scratch import remove_abandoned
from app.tracking.console import ConsoleSink
from app.tracking.events import Event, Sink, Summary
from app.tracking.mlflow_sink import MlflowSink
from app.tracking.series import without_credentials
from app.tracking.summary import write_summary
from app.training.job import prepare_job
from app.workers.environment import configure_ray
from app.workers.outputs import make_run_dir, tracking_uri

log = logging.getLogger(__name__)


def train(config: Config) -> None:
    sys.path.append(os.getcwd())  # A user's model is imported from there.
    uri, job = tracking_uri(config), prepare_job(config)
    configure_ray()
    from app.workers.cluster import check_local_machine, connect
    from app.workers.launch import launch

    check_local_machine(config.cluster)
    make_run_dir(config)
    mlflow = MlflowSink(config, uri)
    sinks: list[Sink] = [ConsoleSink(), mlflow]
    summaries = []

    def send(event: Event) -> None:
        if isinstance(event, Summary):
            summaries.append(event)
        for sink in sinks:
            sink.send(event)

    status = "KILLED"
    try:
        with (
            tempfile.TemporaryDirectory(prefix="ray-train-", dir=config.run_dir) as ray_folder,
            connect(config.cluster) as placement,
        ):
            log.info("Starting %d worker(s) on %s.", config.cluster.workers, "cuda" if placement.gpu else "cpu")
            launch(job, placement, ray_folder, send)
        status = "FINISHED"
    except Exception:
        status = "FAILED"
        raise
    finally:
        for sink in sinks:
            sink.close(status)
        remove_abandoned(Path(config.scratch_dir))
    log.info("Summary: %s", write_summary(config.run_dir, summaries[-1], mlflow.run_id))
    if mlflow.run_id and uri.startswith("sqlite:"):
        log.info("Metrics: mlflow ui --backend-store-uri %s", shlex.quote(uri))
    elif mlflow.run_id:
        log.info("Metrics: run %s at %s", mlflow.run_id, without_credentials(uri))
