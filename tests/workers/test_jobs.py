"""`embank` on a cluster started with `ray start --head`."""

import json
import shutil
import subprocess

import pyarrow.parquet as pq
import pytest

from app.serving.exporting import export
from app.serving.scorer import Scorer
from app.serving.trained import Trained
from tests.support.clicks import click_config, write_clicks
from tests.support.plain import PlainModel
from tests.support.ranks import train
from tests.support.servers import BIN, ROOT, embank, environment, ray_head

pytestmark = pytest.mark.ray


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with ray_head(tmp_path_factory.mktemp("ray"), "--num-cpus", 2) as access:
        yield access


@pytest.fixture
def project(tmp_path):
    """A user's folder, with their config, data and model."""
    folder = tmp_path / "project"
    folder.mkdir()
    write_clicks(folder / "train.parquet")
    shutil.copy(ROOT / "tests/support/models.py", folder / "my_models.py")
    tree = click_config("train.parquet") | {"model": {"name": "my_models:Smooth"}, "cluster": {"workers": 2}}
    (folder / "run.yaml").write_text(json.dumps(tree))
    return folder


def submit(cluster, project, *overrides):
    shutil.copytree(ROOT / "app", project / "app")
    command = [BIN / "ray", "job", "submit", "--working-dir", ".", "--", "python", "-m", "app", "train", "run.yaml"]
    return subprocess.run(
        [*command, *overrides], cwd=project, env=environment(**cluster), capture_output=True, text=True
    )


def test_a_submitted_job_trains_the_same_model_as_plain_pytorch(cluster, project, tmp_path):
    done = submit(cluster, project, f"run.dir={tmp_path}/run", f"storage={{dir: {tmp_path}/ssd, cache_size: 4KiB}}")
    assert done.returncode == 0, done.stdout + done.stderr
    summary = json.loads((tmp_path / "run/summary.json").read_text())
    assert summary["loss"] == pytest.approx(
        PlainModel(click_config(project / "train.parquet")).train().losses[-1], abs=1e-5
    )
    assert summary["tables"]["item"]["ssd_read_bytes"] > 0
    assert summary["mlflow_run_id"]
    assert (tmp_path / "run/mlflow.db").exists()
    assert not list((tmp_path / "ssd").iterdir())


def test_a_job_that_would_write_into_its_disposable_copy_is_refused(cluster, project):
    done = submit(cluster, project)
    assert done.returncode != 0
    assert "Give an absolute path that every node reaches" in done.stdout


def test_a_cluster_that_never_has_room_ends_the_wait(cluster, project):
    waiting = "cluster={workers: 1, shard_actors: 1, shard_labels: {disk: absent}, timeout_seconds: 3}"
    done = embank("train", "run.yaml", waiting, cwd=project, **cluster)
    assert done.returncode == 1
    assert "Error: No workers ran for 3 s" in done.stderr


def test_a_failure_on_one_worker_ends_the_run_with_its_message(cluster, project, tmp_path):
    (project / "app.py").write_text("raise ImportError('the user has a module of this name too')")
    one_big_table = "tables={item: {dim: 64, features: [item], sharding: table_wise}}"
    # Unchecked, so that the cache proves too small in a step, and only on the worker that holds the table.
    storage = f"storage={{dir: {tmp_path}/ssd, cache_size: 1KiB, check_fit: false}}"
    done = embank("train", "run.yaml", one_big_table, storage, cwd=project, **cluster)
    assert done.returncode == 2, done.stderr
    assert "storage.cache_size is too small: step 1 needs" in done.stderr
    assert "Traceback" not in done.stderr
    assert not list((tmp_path / "ssd").iterdir())


def test_scoring_on_the_cluster_keeps_the_order_and_the_scores(cluster, project, tmp_path):
    train(click_config(project / "train.parquet"), f"run.dir={tmp_path}/run")
    export(Trained.find(f"{tmp_path}/run"), f"{tmp_path}/model", tmp_path)
    command = "predict", tmp_path / "model", "train.parquet", tmp_path / "spread.parquet", "--keep", "item", "price"
    done = embank(*command, "--workers", 2, cwd=project, **cluster)
    assert (done.returncode, "Scoring on 2 worker(s)" in done.stderr) == (0, True), done.stderr
    rows, spread = pq.read_table(project / "train.parquet"), pq.read_table(tmp_path / "spread.parquet")
    assert spread.drop_columns("score") == rows.select(["item", "price"])
    assert spread["score"].to_numpy() == pytest.approx(
        Scorer(tmp_path / "model").predict(rows)["score"].to_numpy(), abs=1e-6
    )
