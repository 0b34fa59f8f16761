"""The driver's environment, which Ray reads when it is imported, and its signals."""

import json
import os
import signal
import sys
from typing import Any

from ..config.schema import ClusterConfig
from ..errors import InputError
from ..text.uris import without_credentials

# What Ray's own actors say about Ray at every start. It stays in their log files.
_NOISE = "class name: 'PreemptionWatcher'|exclude_resources"
_ANSWER_VARIABLE, _MOST_ANSWER_SECONDS = "RAY_TRAIN_WORKER_HEALTH_CHECK_TIMEOUT_S", 600


def joins_cluster() -> bool:
    """`ray job submit` sets RAY_ADDRESS, and a user may."""
    return os.environ.get("RAY_ADDRESS", "") not in ("", "local")


def job_config() -> dict[str, Any]:
    """The `runtime_env` and `metadata` of the Ray job that this process is, if it is one."""
    return json.loads(os.environ.get("RAY_JOB_CONFIG_JSON_ENV_VAR", "{}"))


def check_address() -> None:
    """Refuses the kinds of RAY_ADDRESS that reach a cluster from outside. A driver must run on one of its nodes."""
    if "://" in (address := os.environ.get("RAY_ADDRESS", "")):
        raise InputError(
            f"RAY_ADDRESS is {without_credentials(address)}, an address to which work is sent from outside a cluster. "
            "Send this command there with `ray job submit -- embank ...`, or set RAY_ADDRESS=auto on one of the "
            "cluster's nodes, or RAY_ADDRESS=local to use this machine alone."
        )


def configure_ray(config: ClusterConfig) -> None:
    """Sets the variables that Ray reads, so it must be called before Ray is imported."""
    check_address()
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    os.environ.setdefault("RAY_TRAIN_HEALTH_CHECK_INTERVAL_S", "0.5")
    os.environ.setdefault("RAY_TRAIN_ENABLE_STATE_TRACKING", "1")
    os.environ.setdefault("RAY_DEDUP_LOGS_SKIP_REGEX", _NOISE)
    os.environ.setdefault("RAY_COLOR_PREFIX", str(int(sys.stderr.isatty())))
    os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")  # Torch warns when an address has no DNS name.
    # Ray Train can be neither stopped nor told of other room while it waits for room, so it waits in short turns.
    os.environ.setdefault("RAY_TRAIN_WORKER_GROUP_START_TIMEOUT_S", "5")
    # A frozen process must be replaced before the wait for it ends the run.
    os.environ.setdefault(_ANSWER_VARIABLE, str(min(config.timeout_seconds / 2, _MOST_ANSWER_SECONDS)))
    if not joins_cluster():
        # Despite its name, this is how Ray is told on any system to listen on loopback only.
        os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
        os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = "lo"


def answer_seconds() -> float:
    """How long a worker or a shard actor may take to answer, before it counts as dead."""
    return float(os.environ[_ANSWER_VARIABLE])


def worker_settings() -> dict[str, str]:
    """Variables for the workers and the shard actors."""
    return {"TORCH_CPP_LOG_LEVEL": os.environ["TORCH_CPP_LOG_LEVEL"], **_thread_settings()}


def interrupt_on_signals() -> None:
    """`ray job stop` and Kubernetes send SIGTERM, which should end a run as tidily as Ctrl-C does."""
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.default_int_handler)


def _thread_settings() -> dict[str, str]:
    """Torch's threads spin just long enough to bridge two operators, then leave their cores to the pipeline."""
    chosen = {name: os.environ[name] for name in ("OMP_WAIT_POLICY", "GOMP_SPINCOUNT") if name in os.environ}
    return chosen or {"OMP_WAIT_POLICY": "passive", "GOMP_SPINCOUNT": "3000"}
