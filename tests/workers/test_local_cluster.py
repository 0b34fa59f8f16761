"""`embank` on a Ray cluster that it starts itself."""

import ipaddress
import json
import tempfile
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
from mlflow import MlflowClient

from tests.support.servers import BIN, family, free_port, running, wait_until

pytestmark = pytest.mark.ray


@pytest.fixture
def stale_ray_folder():
    """As a cluster that was killed leaves it."""
    with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as folder:
        Path(folder, "ray").mkdir()
        Path(folder, "ray/ray_current_cluster").write_text(f"127.0.0.1:{free_port()}")
        yield folder


def listening_addresses(pid):
    for process in family(pid):
        with suppress(psutil.Error):
            for socket in process.net_connections("tcp"):
                if socket.status == psutil.CONN_LISTEN:
                    address = ipaddress.ip_address(socket.laddr.ip)
                    yield getattr(address, "ipv4_mapped", None) or address, " ".join(process.cmdline())[:200]


def test_the_demo_trains_from_ssd_on_loopback_and_mlflow_shows_it(tmp_path, stale_ray_folder):
    listeners = set()
    with running([BIN / "embank", "demo"], tmp_path / "log", tmp_path, RAY_TMPDIR=stale_ray_folder) as demo:
        wait_until(lambda: listeners.update(listening_addresses(demo.pid)) or demo.poll() is not None, 380)
    log = (tmp_path / "log").read_text()
    assert demo.returncode == 0, log
    assert "synthetic" in log
    assert "Traceback" not in log
    assert any("RayTrainWorker" in command for _, command in listeners)
    assert not [listener for listener in listeners if not listener[0].is_loopback]

    summary = json.loads((tmp_path / "runs/demo/summary.json").read_text())
    assert (summary["steps"], summary["samples"], summary["world_sizes"]) == (235, 120_000, [2])
    assert summary["eval"]["auc"] > 0.7
    assert not list(tmp_path.glob("runs/demo/embank-scratch-*"))
    assert json.loads((tmp_path / "runs/demo/status.json").read_text())["checkpoint_step"] == 235

    client = MlflowClient(f"sqlite:///{tmp_path}/mlflow.db")
    (run,) = client.search_runs([client.get_experiment_by_name("embank").experiment_id])
    assert (run.info.run_id, run.info.status) == (summary["mlflow_run_id"], "FINISHED")
    assert (run.data.params["train.batch_size"], run.data.params["tables.item.pooling"]) == ("512", "mean")
    metrics = run.data.metrics
    assert (metrics["eval/auc"], metrics["train/loss"]) == (summary["eval"]["auc"], summary["loss"])
    assert metrics["table/item/rows"] == summary["tables"]["item"]["rows"]
    assert 0 < metrics["table/item/hit_rate"] < 1
    assert min(metrics[f"table/item/{name}"] for name in ("ssd_read_bytes", "ssd_write_bytes", "evictions")) > 0
    assert {f"pipeline/{stage}/wait_seconds" for stage in ("read", "copy", "route", "prefetch")} <= metrics.keys()
    assert len(client.get_metric_history(run.info.run_id, "train/loss")) == 235
