"""`embank train` on the driver: check everything, train on Ray, and record the result."""

import logging
import os
import re
import shlex
import sys
import uuid
from collections.abc import Callable
from pathlib import Path

from app.checkpoint.archive import Archive
from app.checkpoint.folder import Folder
from app.checkpoint.lease import lease
from app.config import Config
from app.data.conversion import FOLDER, remove_copies
from app.errors import EmbankError
from app.storage.scratch import remove_abandoned
from app.tracking import report
from app.tracking.console import ConsoleSink
from app.tracking.events import Event, Sink
from app.tracking.mlflow_sink import MlflowSink
from app.tracking.provenance import code_tags, data_tags
from app.tracking.run_files import RunFiles
from app.training.job import Job, prepare_job
from app.uris import join, last_part
from app.workers.environment import configure_ray, interrupt_on_signals
from app.workers.outputs import check_run_dir, tracking_uri

log = logging.getLogger(__name__)


def train(config: Config) -> None:
    interrupt_on_signals()
    try:
        finished = _train(config)
    except KeyboardInterrupt:
        finished = False
    if not finished:
        last = Archive(Folder(config.run_dir)).latest()
        way_on = f"The same command resumes after step {last.step}." if last else "There is no checkpoint yet."
        raise EmbankError(f"Interrupted. {way_on}")


def _train(config: Config) -> bool:
    sys.path.append(os.getcwd())  # A user's model is imported from there.
    check_run_dir(config)
    uri, job = tracking_uri(config), prepare_job(config)
    configure_ray(config.cluster)
    from app.workers.cluster import check_local_machine

    check_local_machine(job)
    folder = Folder(config.run_dir)
    with lease(folder):
        Archive(folder).begin(job.run, workers=0)
        remove_copies(join(config.run_dir, FOLDER), but=job.copies)
        page = report.Report(config)
        files, mlflow = RunFiles(folder.write, page), MlflowSink(config, uri, job.run, page)
        sinks: list[Sink] = [page, ConsoleSink(), files, mlflow]
        status = "KILLED"
        try:
            _train_on_ray(job, folder, sinks, mlflow.tag)
            status = "FINISHED" if files.summary else status
        except Exception:
            status = "FAILED"
            raise
        finally:
            for sink in sinks:
                sink.close(status)
            remove_abandoned(Path(config.scratch_dir))
        if status == "KILLED":
            return False
        Folder(config.run_dir, config.cluster.timeout_seconds).write("summary.json", files.summary_json(mlflow.run_id))
    log.info("Report: %s\nSummary: %s", folder.show(report.NAME), folder.show("summary.json"))
    if mlflow.run_id and uri.startswith("sqlite:"):
        log.info("Metrics: mlflow ui --backend-store-uri %s", shlex.quote(uri))
    elif mlflow.run_id:
        log.info("Metrics: %s", mlflow.link or f"run {mlflow.run_id} at {uri}")
    return True


def _train_on_ray(job: Job, folder: Folder, sinks: list[Sink], tag: Callable[[dict[str, str]], None]) -> None:
    from app.workers.cluster import connect
    from app.workers.launch import RAY_FOLDER, launch
    from app.workers.prometheus import PrometheusSink

    config, name = job.config, last_part(job.config.run_dir)
    samples = sum(group.rows for group in job.train)
    tag(code_tags() | data_tags(config.data.train, [file.fingerprint for file in job.data], samples))
    # Ray Train wants a new name each time, and makes a folder of it.
    unique_name = re.sub(r"[^\w.-]", "_", name)[:100] + f"-{uuid.uuid4().hex[:6]}"
    sinks.append(PrometheusSink(name))

    def send(event: Event) -> None:
        for sink in sinks:
            sink.send(event)

    folder.delete_tree(RAY_FOLDER)  # Ray Train's pointers, from a run that has ended.
    with connect(config.cluster) as connection:
        interrupt_on_signals()  # Ray has put a handler of its own in place.
        tag(connection.tags | {"ray.train_run": unique_name})
        log.info("Starting workers on %s.", "cuda" if connection.placement.gpu else "cpu")
        launch(job, unique_name, connection.placement, send)
