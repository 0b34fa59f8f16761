"""Joins a Ray cluster or starts a local one, and decides what each worker asks of it."""

import logging
import math
import os
import socket
from collections.abc import Iterator
from contextlib import chdir, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import quote

import ray
import torch
from ray._private.utils import get_num_cpus

from app.config.schema import ClusterConfig
from app.errors import EmbankError, InputError
from app.planning.fit import check_fit
from app.planning.forecast import Forecast
from app.planning.machines import like_this_machine
from app.planning.placement import make_plan
from app.training.job import Job
from app.workers.environment import job_config, joins_cluster

_OBJECT_STORE_BYTES = 256 * 2**20  # Tensors travel by collectives, so Ray's store holds next to nothing.
_MOST_AUTO_CPUS = 16

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Node:
    cpus: float
    gpus: float

    def workers(self, cpus: float, gpu: bool) -> int:
        return math.floor(min(self.cpus / cpus + 1e-6, self.gpus if gpu else math.inf))


@dataclass(frozen=True)
class Placement:
    cpus: float
    gpu: bool
    fits: bool


@dataclass(frozen=True)
class Connection:
    placement: Placement
    tags: dict[str, str]
    """For MLflow, to lead back to the Ray job."""


def place(config: ClusterConfig, nodes: list[Node]) -> Placement:
    gpus = sum(node.gpus for node in nodes)
    gpu = config.device == "cuda" or (config.device == "auto" and gpus >= config.min_workers)

    def room(cpus: float) -> int:
        return sum(node.workers(cpus, gpu) for node in nodes)

    cpus = config.cpus_per_worker
    if cpus == "auto":
        wanted = min(config.max_workers, gpus) if gpu and gpus else config.max_workers
        # On a shared cluster, workers that do not fit wait for whole CPUs, which an autoscaler can add.
        fractions = [] if joins_cluster() else [hundredths / 100 for hundredths in range(99, 0, -1)]
        cpus = next((cpus for cpus in [*range(_MOST_AUTO_CPUS, 0, -1), *fractions] if room(cpus) >= wanted), 1)
    return Placement(cpus, gpu, fits=room(cpus) >= config.min_workers)


def _shortfall(config: ClusterConfig, placement: Placement, nodes: list[Node]) -> str:
    each = f"{placement.cpus:g} CPU{' and a GPU' if placement.gpu else ''}"
    return (
        f"{config.min_workers} worker(s) with {each} each do not fit on "
        f"{sum(node.cpus for node in nodes):g} CPUs and {sum(node.gpus for node in nodes):g} GPUs."
    )


def check_local_machine(job: Job) -> None:
    """Refuses at once what the workers would refuse once Ray is up."""
    config = job.config.cluster
    if joins_cluster():
        return
    if config.shard_labels or config.shard_resources:
        raise InputError(
            "cluster.shard_resources and cluster.shard_labels choose among a cluster's nodes. "
            "Submit this run to a cluster, or remove them to train on this machine."
        )
    nodes = [Node(get_num_cpus(), torch.cuda.device_count() if torch.cuda.is_available() else 0)]
    if not (placement := place(config, nodes)).fits:
        remedy = "set cluster.device=cpu" if placement.gpu else "cluster.cpus_per_worker, which may be a fraction"
        raise InputError(f"{_shortfall(config, placement, nodes)} Lower cluster.workers, or {remedy}.")
    if not placement.gpu:
        topology, machines = like_this_machine(job.config, 1, torch.device("cpu"))
        forecast = Forecast(make_plan(job.config, topology, job.profile), job.profile)
        if refusal := check_fit(forecast, machines, job.saved_bytes)[0]:
            raise InputError(refusal)


def _folder_to_import_from() -> Path:
    """Ray puts the current folder first on its workers' import path, where a user's own `app` would hide ours."""
    hidden = Path("app.py").exists() or Path("app").exists()
    return Path(__file__).parents[2] if hidden else Path.cwd()


def _start_local() -> Any:
    """Its processes are told its address. Left to guess, Ray Train's take that of the last `ray start` here."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    inherited = {"RAY_GCS_SERVER_PORT": str(port), "RAY_ADDRESS": f"127.0.0.1:{port}"}
    os.environ.update(inherited)
    try:
        return ray.init("local", logging_level=logging.ERROR, object_store_memory=_OBJECT_STORE_BYTES)
    finally:
        for name in inherited:
            os.environ.pop(name, None)


def alive_nodes() -> list[Node]:
    resources = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    return [Node(node.get("CPU", 0), node.get("GPU", 0)) for node in resources]


def _tags(dashboard: str | None) -> dict[str, str]:
    job_id, submitted = ray.get_runtime_context().get_job_id(), job_config()
    submission = (submitted.get("metadata") or {}).get("job_submission_id")
    tags = {
        "ray.job_id": job_id,
        "ray.submission_id": submission,
        "ray.job_url": dashboard and f"http://{dashboard}/#/jobs/{quote(submission or job_id, safe='')}",
        "ray.working_dir": (submitted.get("runtime_env") or {}).get("working_dir"),
    }
    return {key: value for key, value in tags.items() if value}


@contextmanager
def connect(config: ClusterConfig) -> Iterator[Connection]:
    try:
        with chdir(_folder_to_import_from()):
            context = ray.init(logging_level=logging.ERROR) if joins_cluster() else _start_local()
    except ConnectionError as error:
        raise EmbankError(f"Cannot reach Ray: {error} Unset RAY_ADDRESS to train on this machine.") from None
    try:
        if context.dashboard_url:
            log.info("Ray dashboard: http://%s", context.dashboard_url)
        if not (placement := place(config, nodes := alive_nodes())).fits:
            log.warning("%s Waiting for the cluster to grow.", _shortfall(config, placement, nodes))
        yield Connection(placement, _tags(context.dashboard_url))
    finally:
        ray.shutdown()
