"""Settings that Ray reads when it is imported, and that the processes it starts inherit."""

import os

from app.config.schema import ClusterConfig


def joins_cluster() -> bool:
    """`ray job submit` sets RAY_ADDRESS, and a user may."""
    return os.environ.get("RAY_ADDRESS", "") not in ("", "local")


def configure_ray(config: ClusterConfig) -> None:
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    os.environ.setdefault("RAY_TRAIN_HEALTH_CHECK_INTERVAL_S", "0.5")
    if config.min_workers < config.max_workers:
        # After a node dies, Ray Train may first ask for the old number of workers, and wait this long for them.
        os.environ.setdefault("RAY_TRAIN_WORKER_GROUP_START_TIMEOUT_S", "5")
    if not joins_cluster():
        # Despite its name, this is how Ray is told on any system to listen on loopback only.
        os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
        os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = "lo"
        os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")  # Torch warns when loopback has no DNS name.


def thread_settings() -> dict[str, str]:
    """Torch's threads spin just long enough to bridge two operators, then leave their cores to the pipeline."""
    chosen = {name: os.environ[name] for name in ("OMP_WAIT_POLICY", "GOMP_SPINCOUNT") if name in os.environ}
    return chosen or {"OMP_WAIT_POLICY": "passive", "GOMP_SPINCOUNT": "3000"}
