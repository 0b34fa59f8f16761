"""Joins a Ray cluster or starts a local one, and decides what each worker asks of it."""

import itertools
import logging
import os
import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any
from urllib.parse import quote

import ray
import torch
from ray._private import ray_constants
from ray._private.utils import get_num_cpus
from ray._private.worker import get_dashboard_url

from ..config.schema import ClusterConfig
from ..errors import EmbankError, InputError
from ..launching.environment import job_config
from ..launching.machine import MOST_AUTO_CPUS, check_memory_and_disk
from ..training.job import Job
from .environment import caller_has_ray, joins_cluster
from .installation import check_installation
from .nodes import Node, usable_nodes

_OBJECT_STORE_BYTES = 256 * 2**20  # Tensors travel by collectives, so Ray's store holds next to nothing.

log = logging.getLogger(__name__)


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
    """Shares out what is free. The device goes by all GPUs, so that a run waits for busy ones."""
    nodes = _beside_shard_actors(config, nodes)
    gpus, all_gpus = sum(node.gpus for node in nodes), sum(node.emptied().gpus for node in nodes)
    gpu = config.device == "cuda" or (config.device == "auto" and all_gpus >= config.min_workers)

    def room(cpus: float) -> int:
        return sum(node.workers(cpus, gpu) for node in nodes)

    cpus = config.cpus_per_worker
    if cpus == "auto":
        wanted = min(config.max_workers, gpus) if gpu and gpus else config.max_workers
        # On a shared cluster, workers that do not fit wait for whole CPUs, which an autoscaler can add.
        fractions = [] if joins_cluster() else [hundredths / 100 for hundredths in range(99, 0, -1)]
        cpus = next((cpus for cpus in [*range(MOST_AUTO_CPUS, 0, -1), *fractions] if room(cpus) >= wanted), 1)
    return Placement(cpus, gpu, fits=room(cpus) >= config.min_workers)


def _beside_shard_actors(config: ClusterConfig, nodes: list[Node]) -> list[Node]:
    """The nodes without the CPUs that the shard actors will take, as they spread over those that suit them."""
    nodes, wanted = list(nodes), config.shard_resources
    suitable = [
        number
        for number, node in enumerate(nodes)
        if config.shard_labels.items() <= node.labels.items()
        and all(({"CPU": node.cpus} | node.resources).get(name, 0) >= amount for name, amount in wanted.items())
    ]
    for number in itertools.islice(itertools.cycle(suitable), config.shard_actors):
        nodes[number] = replace(nodes[number], cpus=max(0, nodes[number].cpus - wanted.get("CPU", 0)))
    return nodes


def _shortfall(config: ClusterConfig, placement: Placement, nodes: list[Node]) -> str:
    each = f"{placement.cpus:g} CPU{' and a GPU' if placement.gpu else ''}"
    held = sum(node.held_cpus for node in nodes), sum(node.held_gpus for node in nodes)
    return (
        f"{config.min_workers} worker(s) with {each} each do not fit on "
        f"{sum(node.cpus for node in nodes):g} CPUs and {sum(node.gpus for node in nodes):g} GPUs"
        + (", beside the shard actors." if "CPU" in config.shard_resources else ".")
        + (f" Other jobs hold {held[0]:g} CPUs and {held[1]:g} GPUs." if any(held) else "")
    )


def check_local_machine(job: Job) -> None:
    """Refuses at once what the workers would refuse once Ray is up."""
    config = job.config.cluster
    if joins_cluster() or caller_has_ray():
        check_installation()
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
        check_memory_and_disk(job)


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


def _join_or_start() -> Any:
    try:
        return ray.init(logging_level=logging.ERROR) if joins_cluster() else _start_local()
    except Exception as error:  # Ray has many kinds, for a wrong address, token or version.
        if not joins_cluster():
            raise EmbankError(f"Cannot start Ray on this machine: {error}") from None
        raise EmbankError(
            f"Cannot reach Ray at {os.environ['RAY_ADDRESS']}: {error} On one of the cluster's nodes, set RAY_ADDRESS "
            "to auto, or to the HOST:PORT that `ray start` printed. Unset it to use this machine alone."
        ) from None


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
def on_ray() -> Iterator[str | None]:
    """Join or start a cluster, and yield its dashboard's address, if it has one. The caller's own Ray stays up."""
    with ExitStack() as stack:
        if caller_has_ray():
            dashboard = get_dashboard_url()
        else:
            if not joins_cluster():
                stack.enter_context(_on_loopback_only())
            dashboard = _join_or_start().dashboard_url
            stack.callback(ray.shutdown)
        if dashboard:
            log.info("Ray dashboard: http://%s", dashboard)
        else:
            os.environ["RAY_TRAIN_ENABLE_STATE_TRACKING"] = "0"  # It is for the dashboard, and fails without one.
        yield dashboard


@contextmanager
def _on_loopback_only() -> Iterator[None]:
    """Tell this process and those that it starts. Ray reads the variable once, at an import that may be long past."""
    os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # Despite its name, it holds on any system.
    before, ray_constants.ENABLE_RAY_CLUSTER = ray_constants.ENABLE_RAY_CLUSTER, False
    try:
        yield
    finally:
        ray_constants.ENABLE_RAY_CLUSTER = before


def place_on_cluster(config: ClusterConfig) -> Placement:
    """Places the workers on the cluster as it is now, and says so if they will have to wait."""
    if not (placement := place(config, nodes := list(usable_nodes().values()))).fits:
        shortfall = _shortfall(config, placement, nodes)
        log.warning("%s Waiting for room, for up to %g s.", shortfall, config.timeout_seconds)
    return placement


@contextmanager
def connect(config: ClusterConfig) -> Iterator[Connection]:
    with on_ray() as dashboard:
        yield Connection(place_on_cluster(config), _tags(dashboard))
