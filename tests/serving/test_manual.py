"""What the manual says about evaluating, predicting, exporting and serving, run as it is written there."""

import json
import re
import shlex
import shutil
import subprocess
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
import yaml
from mlflow import MlflowClient
from sklearn.metrics import roc_auc_score

import embank
from app.serving.runtime.pyfunc import _load_pyfunc
from tests.support import servers
from tests.support.clicks import write_clicks
from tests.support.mlflow_database import empty_database
from tests.support.plain import PlainModel
from tests.support.ranks import train

pytestmark = pytest.mark.xdist_group("manual")


def block(page, text):
    """Return the one block of code on a page that has this text."""
    blocks = re.findall(r"^```\w+\n(.*?)^```", (servers.ROOT / page).read_text(), re.DOTALL | re.MULTILINE)
    (found,) = (code for code in blocks if text in code)
    return found


def commands(page, text):
    return [shlex.split(line, comments=True) for line in block(page, text).replace("\\\n", "").splitlines() if line]


def run(command, folder):
    """Return all that an `embank` command has printed."""
    assert command[0] == "embank"
    done = servers.embank(*command[1:], cwd=folder)
    assert done.returncode == 0, done.stderr
    return done.stdout + done.stderr


def write_shop_rows(path, **options):
    path.parent.mkdir(parents=True)
    table = pq.read_table(write_clicks(path, **options), columns=["user", "item", "history", "price", "clicked"])
    table = table.set_column(1, "item", [[f"a{item}" for item in table["item"].to_pylist()]])
    pq.write_table(table.rename_columns({"user": "user_id", "item": "item_id"}), path)
    return str(path)


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    """A folder with the manual's `runs/shop`, `clicks/train` and `today/`, and plain PyTorch's scores for the last."""
    folder = tmp_path_factory.mktemp("project")
    clicks, today = write_shop_rows(folder / "clicks/train/a.parquet"), folder / "today/a.parquet"
    write_shop_rows(today, samples=60, seed=1)
    tree = {
        "data": {"train": clicks, "eval": str(today), "label": "clicked", "dense": ["price"], "shuffle": False},
        "tables": {"user": {"dim": 4, "features": ["user_id"]}, "item": {"dim": 6, "features": ["item_id", "history"]}},
        "model": {"name": "tests.support.models:Smooth"},
        "train": {"batch_size": 24, "lr": 0.01},
    }
    uri = empty_database(folder / "mlflow.db")
    embank.train(tree, {"run.dir": folder / "runs/shop", "mlflow.tracking_uri": uri})
    logits, labels = (plain := PlainModel(tree).train()).score(today)
    scores = 1 / (1 + np.exp(-logits))
    return SimpleNamespace(folder=folder, uri=uri, plain=plain, scores=scores, auc=roc_auc_score(labels, scores))


def test_a_run_is_evaluated_and_scores_a_folder(project):
    evaluate, predict = commands("docs/serving.md", "embank eval runs/shop ")
    assert f"Step 20: AUC {project.auc:.4f}" in run(evaluate, project.folder)
    assert "Wrote 60 scores" in run(predict, project.folder)
    table = pq.read_table(project.folder / "scores.parquet")
    assert table.column_names == ["user_id", "item_id", "score"]
    np.testing.assert_allclose(table["score"], project.scores, atol=1e-5)


def test_the_python_functions(project, monkeypatch):
    monkeypatch.chdir(project.folder)
    exec(block("docs/serving.md", "embank.predict("), names := {})
    np.testing.assert_allclose(names["frame"]["score"], project.scores, atol=1e-5)
    assert names["metrics"]["auc"] == pytest.approx(project.auc)
    rounding = np.finfo(np.float16).eps
    np.testing.assert_allclose(names["vectors"], [project.plain.rows["item", 7], np.zeros(6)], atol=rounding)
    np.testing.assert_allclose(names["scores"]["score"], project.scores[:10], atol=rounding)


@pytest.mark.skipif(not shutil.which("curl"), reason="needs curl")
def test_an_export_is_registered_verified_and_served_without_ray_fbgemm_or_our_package(project, tmp_path, monkeypatch):
    export, serve, request = commands("docs/serving.md", "--register shop")
    assert "Logged to MLflow as models:/shop/1" in run(export, project.folder)
    assert MlflowClient(project.uri).get_model_version("shop", "1").source.endswith("/model")
    assert "Every checksum matches" in run(*commands("docs/serving.md", "embank inspect"), project.folder)

    shutil.copytree(project.folder / "models/shop", tmp_path / "models/shop")
    for name in ("app", "embank", "ray", "fbgemm_gpu"):
        (tmp_path / f"{name}.py").write_text("raise ImportError('the service has none, or its own')")
    port, log = servers.free_port(), tmp_path / "log"
    patience = {"MLFLOW_SCORING_SERVER_REQUEST_TIMEOUT": "300"}  # The first request compiles kernels.
    with servers.running([*serve, "--port", port], log, tmp_path, PYTHONPATH=str(tmp_path), **patience) as server:
        servers.wait_until(lambda: servers.is_listening(port) or server.poll() is not None)
        assert server.poll() is None, log.read_text()
        request = [word.replace("localhost:5000", f"127.0.0.1:{port}") for word in request]
        reply = subprocess.run([*request, "--noproxy", "*"], capture_output=True, check=True).stdout
    (answer,) = json.loads(reply)["predictions"]
    loaded, samples = embank.load(tmp_path / "models/shop"), json.loads(request[-1])["dataframe_records"]

    def plain_scores(samples):
        """With the export's rows, which int8 has rounded."""
        logits = project.plain.logits(samples, lambda table, row_id: torch.from_numpy(loaded.rows(table, [row_id])[0]))
        return logits.sigmoid().tolist()

    assert [answer["score"]] == pytest.approx(plain_scores(samples), abs=1e-5)
    monkeypatch.chdir(tmp_path)
    today = pq.read_table(project.folder / "today")
    exec(block("docs/serving.md", "mlflow.pyfunc"), names := {"frame": today.to_pandas()})
    np.testing.assert_allclose(names["scores"]["score"], plain_scores(today.to_pylist()), atol=1e-5)


def test_tables_move_from_and_to_torchrec(project):
    torch.save({"embedding_bags.user.weight": (theirs := torch.eye(3))}, project.folder / "model.pt")
    bring, take = commands("docs/torchrec.md", "embank import-torchrec")
    settings = yaml.safe_load(run(bring, project.folder))["tables"]["user"]
    assert pq.read_table(settings["init_from"])["embedding"].to_pylist() == theirs.tolist()
    run(take, project.folder)
    weights = torch.load(project.folder / "tables.pt")[
        "sparse_arch.embedding_bag_collection.embedding_bags.user.weight"
    ]
    ids = pq.read_table(project.folder / "tables.pt.ids/user.parquet")["id"].to_pylist()
    torch.testing.assert_close(weights, torch.stack([project.plain.rows["user", x] for x in ids]), rtol=0, atol=1e-5)


def test_the_tutorial_s_request_is_answered(movielens, tmp_path):
    """The server's command is that of the test above, so here the request goes straight to what the server calls."""
    *_, serve = commands("docs/movielens.md", "mlflow models serve")
    assert [word.replace("movielens", "shop") for word in serve] in commands("docs/serving.md", "--register shop")
    train(movielens, f"run.dir={tmp_path}/run", "cluster.workers=1", "train.max_steps=5", "data.eval=[]")
    embank.export(tmp_path / "run", tmp_path / "export")
    body = shlex.split(block("docs/movielens.md", "curl"))[-1]
    answer = _load_pyfunc(f"{tmp_path}/export").answer(body.encode(), "application/json")
    expected = embank.predict(tmp_path / "run", pa.Table.from_pylist(json.loads(body)["dataframe_records"]))
    np.testing.assert_allclose(answer["score"], expected["score"], atol=1e-6)
