"""A model keeps the rule for cells that it was first trained by.

`version_1` was written under the first rule, from UUIDs, `10.0` beside `10`, and epoch seconds. Its `scores.parquet`
has what that release gave for `data`, after the run's one epoch and after a second.
"""

import shutil
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest

from app.serving.batch.prediction import predict
from app.serving.batch.tasks import score_here
from app.serving.exports.writing import apply, export
from app.serving.trained import Trained
from tests.support.ranks import train

RELEASED = Path(__file__).parent / "version_1"
TREE = {
    "data": {
        "train": str(RELEASED / "data"),
        "label": "y",
        "dense": ["at"],
        "transforms": {"at": "standardise"},
        "list_separator": "|",
    },
    "tables": {name: {"dim": 4, "features": [name], "pooling": "mean"} for name in ("user", "item", "tags")}
    | {"at": {"dim": 4, "features": ["at"], "buckets": 8}},
    "model": {"name": "deepfm", "options": {"top": [4]}},
    "train": {"batch_size": 32, "lr": 0.01},
}


@pytest.fixture
def assert_scores(tmp_path):
    def check(model, epoch):
        predict(Trained.find(str(model)), str(RELEASED / "data"), f"{tmp_path}/out.parquet", [], tmp_path, score_here)
        expected = pq.read_table(RELEASED / "scores.parquet")[epoch]
        np.testing.assert_allclose(pq.read_table(tmp_path / "out.parquet")["score"], expected, atol=1e-5)

    return check


@pytest.mark.parametrize("model", ["run", "export"])
def test_it_scores_its_own_files_as_before(assert_scores, model):
    assert_scores(RELEASED / model, "first_epoch")


def test_it_keeps_its_rule_through_a_resume_and_a_delta(assert_scores, tmp_path):
    run = shutil.copytree(RELEASED / "run", tmp_path / "run")
    train(TREE, f"run.dir={run}", "train.epochs=2")
    assert_scores(run, "second_epoch")
    export(Trained.find(str(run)), f"{tmp_path}/delta", tmp_path, since=3)
    apply([str(RELEASED / "export"), f"{tmp_path}/delta"], f"{tmp_path}/merged", tmp_path)
    assert_scores(tmp_path / "merged", "second_epoch")


def test_it_keeps_its_rule_through_a_warm_start(assert_scores, tmp_path):
    train(TREE, f"run={{dir: {tmp_path}/run, warm_start: {RELEASED}/run}}", "train.lr=0", "embedding.lr=0")
    assert_scores(tmp_path / "run", "first_epoch")
