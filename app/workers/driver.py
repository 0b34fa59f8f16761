"""`embank train` on the driver: check everything, train on Ray, and record the result."""

import logging
import os
import shlex
import sys
from pathlib import Path

from app.checkpoint.archive import Archive
from app.checkpoint.folder import Folder
from app.checkpoint.lease import lease
from app.config import Config
from app.data.conversion import FOLDER, remove_copies
from app.errors import EmbankError
from app.storage.scratch import remove_abandoned
from app.tracking.console import ConsoleSink
from app.tracking.events import Event, Sink
from app.tracking.mlflow_sink import MlflowSink
from app.tracking.run_files import RunFiles
from app.training.job import Job, prepare_job
from app.uris import join
from app.workers.environment import configure_ray
from app.workers.outputs import check_run_dir, tracking_uri

log = logging.getLogger(__name__)


def train(config: Config) -> None:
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
        mlflow, files = MlflowSink(config, uri, job.run), RunFiles(folder.write)
        _train_on_ray(job, folder, files, [ConsoleSink(), files, mlflow])
        Folder(config.run_dir, config.cluster.timeout_seconds).write("summary.json", files.summary_json(mlflow.run_id))
    log.info("Summary: %s", folder.show("summary.json"))
    if mlflow.run_id and uri.startswith("sqlite:"):
        log.info("Metrics: mlflow ui --backend-store-uri %s", shlex.quote(uri))
    elif mlflow.run_id:
        log.info("Metrics: run %s at %s", mlflow.run_id, uri)


def _train_on_ray(job: Job, folder: Folder, files: RunFiles, sinks: list[Sink]) -> None:
    from app.workers.cluster import connect
    from app.workers.launch import RAY_FOLDER, launch

    def send(event: Event) -> None:
        for sink in sinks:
            sink.send(event)

    status = "KILLED"
    try:
        folder.delete_tree(RAY_FOLDER)  # Ray Train's pointers, from a run that has ended.
        with connect(job.config.cluster) as placement:
            log.info("Starting workers on %s.", "cuda" if placement.gpu else "cpu")
            launch(job, placement, send)
        if files.summary:
            status = "FINISHED"
    except KeyboardInterrupt:
        pass
    except Exception:
        status = "FAILED"
        raise
    finally:
        for sink in sinks:
            sink.close(status)
        remove_abandoned(Path(job.config.scratch_dir))
    if status == "KILLED":
        last = Archive(folder).latest()
        way_on = f"The same command resumes after step {last.step}." if last else "There is no checkpoint yet."
        raise EmbankError(f"Interrupted. {way_on}")
