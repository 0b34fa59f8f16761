"""`embank`, installed from a wheel, on a Ray cluster that it starts itself."""

import ipaddress
import json
import subprocess
import sys
import sysconfig
import tempfile
import venv
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
from mlflow import MlflowClient

from tests.support.servers import ROOT, family, free_port, running, wait_until

pytestmark = pytest.mark.ray


@pytest.fixture
def stale_ray_folder():
    """As a cluster that was killed leaves it."""
    with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as folder:
        Path(folder, "ray").mkdir()
        Path(folder, "ray/ray_current_cluster").write_text(f"127.0.0.1:{free_port()}")
        yield folder


@pytest.fixture
def installed(tmp_path_factory):
    """The command of a new environment, which has the wheel, and borrows only the dependencies from this one."""
    folder = tmp_path_factory.mktemp("wheel")
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", folder], cwd=ROOT, check=True)
    venv.create(folder / "venv", symlinks=True)
    pip = [sys.executable, "-m", "pip", "--python", python := folder / "venv/bin/python"]
    subprocess.run([*pip, "install", "--no-deps", "--no-index", *folder.glob("*.whl")], check=True)
    (packages,) = folder.glob("venv/lib/*/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    found = subprocess.check_output([python, "-c", "import app; print(app.__file__)"], cwd=folder, text=True)
    assert Path(found.strip()).is_relative_to(packages)
    return folder / "venv/bin/embank"


def listening_addresses(pid):
    for process in family(pid):
        with suppress(psutil.Error):
            for socket in process.net_connections("tcp"):
                if socket.status == psutil.CONN_LISTEN:
                    address = ipaddress.ip_address(socket.laddr.ip)
                    yield getattr(address, "ipv4_mapped", None) or address, " ".join(process.cmdline())[:200]


def test_the_wheel_s_demo_trains_from_ssd_on_loopback_and_mlflow_shows_it(tmp_path, installed, stale_ray_folder):
    listeners = set()
    with running([installed, "demo"], tmp_path / "log", tmp_path, RAY_TMPDIR=stale_ray_folder) as demo:
        wait_until(lambda: listeners.update(listening_addresses(demo.pid)) or demo.poll() is not None, 380, every=1)
    log = (tmp_path / "log").read_text()
    assert demo.returncode == 0, log
    assert "synthetic" in log
    assert "Traceback" not in log
    assert any("RayTrainWorker" in command for _, command in listeners)
    assert not [listener for listener in listeners if not listener[0].is_loopback]

    summary = json.loads((tmp_path / "runs/demo/summary.json").read_text())
    assert (summary["steps"], summary["samples"], summary["world_sizes"]) == (235, 120_000, [2])
    assert summary["eval"]["auc"] > 0.7
    assert summary["diagnosis"]["advice"] in log
    assert "Finished" in (tmp_path / "runs/demo/report.html").read_text()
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

    export = [installed, "export", "runs/demo", "model", "--log-model"]
    done = subprocess.run(export, cwd=tmp_path, capture_output=True, text=True)
    assert f"Logged to MLflow as runs:/{run.info.run_id}/model" in done.stderr
    assert {"config.yaml", "plan.json", "report.html"} <= {x.path for x in client.list_artifacts(run.info.run_id)}
