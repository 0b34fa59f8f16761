"""`embank train` on the driver: check everything, train on Ray, and record the result."""

import logging
import os
import re
import shlex
import sys
import uuid
from collections.abc import Callable
from pathlib import Path

from ..checkpoint.archive import Archive
from ..checkpoint.folder import Folder
from ..checkpoint.lease import lease
from ..config import Config
from ..data.reading.conversion import FOLDER, remove_copies
from ..errors import EmbankError
from ..storage.scratch import remove_abandoned
from ..text.uris import join, last_part
from ..tracking import report
from ..tracking.console import ConsoleSink
from ..tracking.mlflow_sink import MlflowSink
from ..tracking.provenance import code_tags, data_tags
from ..tracking.run_files import SUMMARY, RunFiles
from ..tracking.sinks import Sinks
from ..training.finished import is_finished, nothing_to_train
from ..training.job import Job, prepare_job
from .environment import configure_ray, interrupt_on_signals
from .outputs import check_run_dir, tracking_uri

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
    if is_finished(job):
        log.warning("%s", nothing_to_train(job))
        return True
    if job.arrived:
        log.info("Leaving out %d file(s) that arrived after this run began.", job.arrived)
    config = job.config  # In the order of its checkpoint.
    configure_ray(config.cluster)
    from .cluster import check_local_machine

    check_local_machine(job)
    folder, patient = Folder(config.run_dir), Folder(config.run_dir, config.cluster.timeout_seconds)
    with lease(folder):
        Archive(folder).begin(job.run, workers=0)
        remove_copies(join(config.run_dir, FOLDER), but=job.copies)
        page = report.Report(config)
        files, mlflow = RunFiles(folder.write, page), MlflowSink(config, uri, job.run, page)
        sinks = Sinks()
        sinks.add(page, "The report")
        sinks.add(ConsoleSink(), "The progress on this console")
        sinks.add(files, "status.json")
        sinks.add(mlflow, "The metrics in MLflow")
        status = "KILLED"
        try:
            _train_on_ray(job, folder, sinks, mlflow.tag)
            if files.summary:
                Archive(patient).check_ends_at(files.summary.steps)
                status = "FINISHED"
        except Exception:
            status = "FAILED"
            raise
        finally:
            sinks.close(status)
            remove_abandoned(Path(config.scratch_dir))
        if status == "KILLED":
            return False
        patient.write(SUMMARY, files.summary_json(mlflow.run_id))
    log.info("Report: %s\nSummary: %s", folder.show(report.NAME), folder.show(SUMMARY))
    if mlflow.run_id and uri.startswith("sqlite:"):
        log.info("Metrics: mlflow ui --backend-store-uri %s", shlex.quote(uri))
    elif mlflow.run_id:
        log.info("Metrics: %s", mlflow.link or f"run {mlflow.run_id} at {uri}")
    return True


def _train_on_ray(job: Job, folder: Folder, sinks: Sinks, tag: Callable[[dict[str, str]], None]) -> None:
    from .cluster import connect
    from .launch import RAY_FOLDER, launch
    from .prometheus import PrometheusSink

    config, name = job.config, last_part(job.config.run_dir)
    samples = sum(group.rows for group in job.train)
    tag(code_tags() | data_tags(config.data.train, [file.fingerprint for file in job.data], samples))
    # Ray Train wants a new name each time, and makes a folder of it.
    unique_name = re.sub(r"[^\w.-]", "_", name)[:100] + f"-{uuid.uuid4().hex[:6]}"
    sinks.add(PrometheusSink(name), "The metrics for Prometheus")

    folder.delete_tree(RAY_FOLDER)  # Ray Train's pointers, from a run that has ended.
    with connect(config.cluster) as connection:
        interrupt_on_signals()  # Ray has put a handler of its own in place.
        tag(connection.tags | {"ray.train_run": unique_name})
        log.info("Starting workers on %s.", "cuda" if connection.placement.gpu else "cpu")
        launch(job, unique_name, connection.placement, sinks.send)
