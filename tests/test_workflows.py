"""The commands of the README and the tutorial, and the notebook, as they are written there."""

import ipaddress
import json
import re
import shlex
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path

import nbclient
import nbformat
import psutil
import pyarrow.parquet as pq
import pytest
from mlflow import MlflowClient

from app.data.examples.synthetic import write_click_log
from tests.support.servers import BIN, ROOT, check_output, embank, environment, family, free_port, running, wait_until


@pytest.fixture
def stale_ray_folder():
    """As a cluster that was killed leaves it."""
    with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as folder:
        Path(folder, "ray").mkdir()
        Path(folder, "ray/ray_current_cluster").write_text(f"127.0.0.1:{free_port()}")
        yield folder


def commands_in(page):
    """Return the arguments of each `embank` command in the page's shell blocks."""
    blocks = "".join(re.findall(r"```sh\n(.*?)```", (ROOT / page).read_text(), re.DOTALL))
    return [shlex.split(line, comments=True)[1:] for line in blocks.splitlines() if line.startswith("embank ")]


def run_all(commands, folder):
    for arguments in commands:
        done = embank(*arguments, cwd=folder)
        assert done.returncode == 0, f"{arguments}: {done.stderr}"


def summary_of(run_dir):
    return json.loads((run_dir / "summary.json").read_text())


def listening_addresses(pid):
    for process in family(pid):
        with suppress(psutil.Error):
            for socket in process.net_connections("tcp"):
                if socket.status == psutil.CONN_LISTEN:
                    address = ipaddress.ip_address(socket.laddr.ip)
                    yield getattr(address, "ipv4_mapped", None) or address, " ".join(process.cmdline())[:200]


@pytest.mark.ray
def test_the_demo_trains_from_ssd_on_loopback_and_mlflow_shows_it(tmp_path, stale_ray_folder):
    listeners = set()
    with running([BIN / "embank", "demo"], tmp_path / "log", tmp_path, RAY_TMPDIR=stale_ray_folder) as demo:
        wait_until(lambda: listeners.update(listening_addresses(demo.pid)) or demo.poll() is not None, 380, every=1)
    log = (tmp_path / "log").read_text()
    assert demo.returncode == 0, log
    assert "synthetic" in log
    assert "Traceback" not in log
    assert any("RayTrainWorker" in command for _, command in listeners)
    assert not [listener for listener in listeners if not listener[0].is_loopback]

    summary = summary_of(tmp_path / "runs/demo")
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

    done = embank("export", "runs/demo", "model", "--log-model", cwd=tmp_path)
    assert f"Logged to MLflow as runs:/{run.info.run_id}/model" in done.stderr
    assert {"config.yaml", "plan.json", "report.html"} <= {x.path for x in client.list_artifacts(run.info.run_id)}


def test_the_readme_leads_from_data_to_scores_and_an_export(tmp_path):
    """The demo has its own test, so only its data is made here."""
    write_click_log(tmp_path / "data/demo")
    run_all([arguments for arguments in commands_in("README.md") if arguments[0] != "demo"], tmp_path)
    assert summary_of(tmp_path / "runs/shop")["eval"]["auc"] > 0.6
    assert pq.read_metadata(tmp_path / "scores.parquet").num_rows == 20_000
    assert (tmp_path / "models/shop/MLmodel").exists()


@pytest.mark.ray
def test_the_tutorial_trains_the_same_model_on_ray_and_without_it(shared_data, tmp_path):
    shutil.make_archive(tmp_path / "ml-latest-small", "zip", shared_data / "movielens", "raw")
    shutil.copytree(ROOT / "configs", tmp_path / "configs")
    run_all(commands_in("docs/movielens.md"), tmp_path)
    first, tuned = (summary_of(tmp_path / "runs" / name) for name in ("movielens", "tuned"))
    assert (first["world_sizes"], tuned["world_sizes"], first.keys()) == ([2], [1], tuned.keys())
    assert [first["eval"]["auc"], tuned["eval"]["auc"]] == pytest.approx([0.78, 0.78], abs=0.005)
    assert pq.read_table(tmp_path / "scores.parquet").column_names == ["user_id", "movie_id", "score"]


_BEFORE = f"""
import sys; sys.path.append({str(ROOT)!r})
from tests.support.process_state import process_state
import pandas
before = process_state()
"""
_AFTER = """
assert process_state() == before, [key for key, value in process_state().items() if value != before[key]]
assert not sys.modules["ray"].is_initialized()
"""


@pytest.mark.ray
def test_the_notebook_trains_a_cell_s_model_on_one_worker_and_on_two(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", environment()["PATH"])
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path / "ipython"))
    notebook = nbformat.read(ROOT / "docs/notebook.ipynb", as_version=4)
    notebook.cells = [nbformat.v4.new_code_cell(_BEFORE), *notebook.cells, nbformat.v4.new_code_cell(_AFTER)]
    nbclient.NotebookClient(notebook, resources={"metadata": {"path": tmp_path}}).execute()
    check_output(json.dumps([cell.get("outputs") for cell in notebook.cells]), expect_traceback=False)
    one, two = (summary_of(tmp_path / "runs" / name) for name in ("one", "two"))
    assert (one["world_sizes"], two["world_sizes"]) == ([1], [2])
    assert one["eval"]["auc"] > 0.7
    assert two["loss"] == pytest.approx(one["loss"], abs=1e-4)
    assert (tmp_path / "models/two/code/model_class.pickle").exists()
