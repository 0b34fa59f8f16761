"""The driver's environment, which Ray reads when it is imported, and its signals."""

import json
import os
import signal
import sys
from typing import Any

from app.config.schema import ClusterConfig

# What Ray's own actors say about Ray at every start. It stays in their log files.
_NOISE = "class name: 'PreemptionWatcher'|exclude_resources"


def joins_cluster() -> bool:
    """`ray job submit` sets RAY_ADDRESS, and a user may."""
    return os.environ.get("RAY_ADDRESS", "") not in ("", "local")


def job_config() -> dict[str, Any]:
    """The `runtime_env` and `metadata` of the Ray job that this process is, if it is one."""
    return json.loads(os.environ.get("RAY_JOB_CONFIG_JSON_ENV_VAR", "{}"))


def configure_ray(config: ClusterConfig) -> None:
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    os.environ.setdefault("RAY_TRAIN_HEALTH_CHECK_INTERVAL_S", "0.5")
    os.environ.setdefault("RAY_TRAIN_ENABLE_STATE_TRACKING", "1")
    os.environ.setdefault("RAY_DEDUP_LOGS_SKIP_REGEX", _NOISE)
    os.environ.setdefault("RAY_COLOR_PREFIX", str(int(sys.stderr.isatty())))
    os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")  # Torch warns when an address has no DNS name.
    if config.min_workers < config.max_workers:
        # After a node dies, Ray Train may first ask for the old number of workers, and wait this long for them.
        os.environ.setdefault("RAY_TRAIN_WORKER_GROUP_START_TIMEOUT_S", "5")
    if not joins_cluster():
        # Despite its name, this is how Ray is told on any system to listen on loopback only.
        os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
        os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = "lo"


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
