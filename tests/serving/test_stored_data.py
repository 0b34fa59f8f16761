"""`eval` finds the data that a run's stored config names, wherever the run is now."""

import shutil

import pytest

from app.checkpoint.archive import Archive
from app.checkpoint.folder import Folder
from app.config import build_config
from app.config.convert import public_tree
from app.errors import InputError
from app.serving.batch.evaluation import evaluate
from app.serving.batch.prediction import predict
from app.serving.batch.tasks import score_here
from app.serving.trained import Trained
from tests.support.clicks import click_config, write, write_clicks
from tests.support.ranks import train


def make_project(folder, *overrides):
    (folder / "data").mkdir(parents=True)
    write_clicks(folder / "data/eval.parquet", 60, seed=1)
    tree = click_config(write_clicks(folder / "data/train.parquet", 100))
    return train(tree, f"run.dir={folder}/runs/shop", *overrides).summary.eval


def logloss(run, tmp_path):
    return pytest.approx(evaluate(Trained.find(str(run)), None, tmp_path, score_here)["logloss"], abs=1e-5)


def test_held_out_rows_leave_out_pretrained_vectors_that_lie_among_the_data(tmp_path):
    (data := tmp_path / "data").mkdir()
    write_clicks(data / "train.parquet", 100)
    vectors = write(data / "a_vectors.parquet", id=[1, 2], embedding=[[0.5] * 4] * 2)
    settings = f"tables.user.init_from={vectors}", "data.holdout=0.3", f"run.dir={tmp_path}/run"
    expected = train(click_config(data), *settings).summary.eval["logloss"]
    assert logloss(tmp_path / "run", tmp_path) == expected


def test_a_list_separator_may_be_set_for_the_group_column(tmp_path):
    data = write(tmp_path / "a.parquet", id=[1, 2, 1, 3], y=[0, 1, 0, 1], user=["a|", "a", "b|", "b"])
    tree = {
        "data": {"train": data, "eval": data, "label": "y", "group": "user", "list_separator": {"user": "|"}},
        "tables": {"t": {"dim": 4, "features": ["id"]}},
    }
    expected = train(tree, f"run.dir={tmp_path}/run").summary.eval["grouped_auc"]
    assert expected is not None  # Unsplit, each group would have one sample.
    assert evaluate(Trained.find(f"{tmp_path}/run"), None, tmp_path, score_here)["grouped_auc"] == expected


@pytest.mark.parametrize("setting", ["data.eval={}/data/ev*.parquet", "data.holdout=0.3"])
def test_a_moved_project_is_evaluated_on_its_own_data(tmp_path, setting):
    old, new = tmp_path / "project", tmp_path / "archive/renamed"
    expected = make_project(old, setting.format(old))["logloss"]
    new.parent.mkdir()
    old.rename(new)
    assert logloss(new / "runs/shop", tmp_path) == expected
    (old / "data").mkdir(parents=True)  # Another project takes its place.
    for name in ("train", "eval"):
        write_clicks(old / f"data/{name}.parquet", 60, seed=5)
    (tmp_path / "latest").symlink_to(new / "runs/shop")
    assert logloss(tmp_path / "latest", tmp_path) == expected
    model = Trained.find(f"{new}/runs/shop")
    with pytest.raises(InputError, match=r"data\.train"):
        predict(model, f"{old}/data", f"{new}/data/train.parquet", [], tmp_path, score_here)


def test_a_run_that_moves_alone_keeps_the_data_that_stayed(tmp_path):
    expected = make_project(tmp_path / "a", f"data.eval={tmp_path}/a/data/eval.parquet")["logloss"]
    (tmp_path / "b/data").mkdir(parents=True)
    for name in ("train", "eval"):
        write_clicks(tmp_path / f"b/data/{name}.parquet", 60, seed=5)
    shutil.move(tmp_path / "a/runs", tmp_path / "b/runs")
    assert logloss(tmp_path / "b/runs/shop", tmp_path) == expected
    for name in "ab":
        shutil.rmtree(tmp_path / name / "data")
    with pytest.raises(InputError, match=r"a/data/eval\.parquet"):
        logloss(tmp_path / "b/runs/shop", tmp_path)


@pytest.mark.parametrize(
    ("given", "stored"),
    [
        ("s3://key:se/cret@b/x?endpoint_override=h:9&scheme=http", "s3://b/x?endpoint_override=h:9&scheme=http"),
        ("s3://b/x?access_key=k&secret_key=s&region=eu&session_token=t", "s3://b/x?region=eu"),
        ("s3://b/x?endpoint_override=http%3A%2F%2Fu%3Asecret%40h", "s3://b/x"),
        ("gs://anonymous@b/x?endpoint_override=h:9", "gs://anonymous@b/x?endpoint_override=h:9"),
        ("abfs://box@account.example/x?sv=1&sig=secret", "abfs://box@account.example/x"),
        ("abfs://account:secret@h/box/x", "abfs://h/box/x"),
        ("https://token@h/x?region=secret", "https://h/x"),
    ],
)
def test_a_stored_uri_says_where_its_store_is_and_holds_no_secret(given, stored):
    assert public_tree(build_config(click_config(given)))["data"]["train"] == [stored]


@pytest.mark.xdist_group("s3")
def test_eval_reaches_a_run_s_data_at_its_endpoint(bucket, tmp_path, monkeypatch):
    with open(write_clicks(tmp_path / "a.parquet", 60), "rb") as file:
        Folder(bucket.uri("data")).write("a.parquet", file.read())
    tree, remote = click_config(bucket.uri("data")), bucket.uri("evaluated")
    options = f"data.eval={bucket.uri('data')}", f"run.dir={tmp_path}/run"
    expected = train(tree, *options).summary.eval["logloss"]
    stored = Trained.find(f"{tmp_path}/run").manifest
    assert ("endpoint_override" in stored.config["data"]["eval"][0], b"hunter2" in stored.encode()) == (True, False)
    with monkeypatch.context() as patch:
        patch.setenv("AWS_ACCESS_KEY_ID", "test")
        patch.setenv("AWS_SECRET_ACCESS_KEY", "hunter2")
        assert logloss(tmp_path / "run", tmp_path) == expected

    # The credentials of RUN open its data too, and so does its endpoint where an earlier release stored none.
    expected = train(tree, "data.holdout=0.3", f"run.dir={remote}").summary.eval["logloss"]
    assert logloss(remote, tmp_path) == expected
    stored = (archive := Archive(Folder(remote))).latest()
    stored.config["data"]["train"], stored.config["run"]["dir"] = ["s3://bucket/data"], "s3://bucket/evaluated"
    archive.folder.write(stored.name, stored.encode())
    assert logloss(remote, tmp_path) == expected
