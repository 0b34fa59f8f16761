"""Which runs have nothing left to do. `tests/workers/test_day_after_day.py` has what the command then says."""

import dataclasses
import json

import pytest

from app.config import build_config
from app.training.finished import is_finished, nothing_to_train
from app.training.job import prepare_job
from tests.support.clicks import click_config, write_clicks
from tests.support.ranks import train


@pytest.fixture
def tree(tmp_path):
    tree = click_config(write_clicks(tmp_path / "train.parquet", samples=96))
    tree["data"]["eval"] = write_clicks(tmp_path / "eval.parquet", samples=96, seed=1)
    return tree


@pytest.fixture
def run(tree, tmp_path):
    """Trains, and writes the summary as the driver does."""

    def train_to_the_end(*overrides, summary=True):
        result = train(tree, f"run.dir={tmp_path}/run", *overrides).summary
        if summary:
            (tmp_path / "run/summary.json").write_text(json.dumps(dataclasses.asdict(result)))
        return result

    return train_to_the_end


@pytest.fixture
def job(tree, tmp_path):
    return lambda *overrides: prepare_job(build_config(tree, [f"run.dir={tmp_path}/run", *overrides]))


def test_a_run_is_finished_once_its_last_step_has_a_summary(run, job, tmp_path):
    assert not is_finished(job())
    run(summary=False)
    assert not is_finished(job())
    run()
    assert [is_finished(job(x)) for x in ("train.lr=1", "train.max_steps=2", "train.epochs=2")] == [True, True, False]
    run("train.epochs=2", summary=False)
    assert not is_finished(job("train.epochs=2"))  # The summary is of the first epoch.
    (tmp_path / "run/summary.json").write_text('{"steps": 8')
    assert not is_finished(job("train.epochs=2"))


def test_a_run_that_stopped_early_is_finished_until_it_gets_more_patience(run, job):
    stopping = "train.epochs=20", "eval={every_steps: 2, patience: 1, min_gain: 1}"
    summary = run(*stopping)
    assert (summary.steps, summary.stopped_at, is_finished(job(*stopping))) == (2, 4, True)
    assert "raise train.epochs and eval.patience." in nothing_to_train(job(*stopping))
    assert not is_finished(job(*stopping, "eval.patience=2"))
    assert run(*stopping, "eval.patience=2", summary=False).steps == 2
    assert not is_finished(job(*stopping, "eval.patience=2"))  # The summary has the same best step, but is older.


def test_other_eval_data_points_to_the_eval_command(run, job, tree, tmp_path):
    run()
    message = nothing_to_train(job(f"data.eval={tree['data']['train']}"))
    assert message.endswith(f"To evaluate it on other data: embank eval {tmp_path}/run DATA")
