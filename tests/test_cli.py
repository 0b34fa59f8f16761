"""The command, up to the point where Ray would start."""

import json
import subprocess
import sys

import pytest

from tests.support.clicks import click_config, write_clicks
from tests.support.servers import ROOT, check_output, embank


def imported_by(*arguments, cwd):
    command = [sys.executable, "-X", "importtime", "-m", "app", *arguments]
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
    return done, {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}


def test_help_imports_nothing_heavy():
    done, modules = imported_by("--help", cwd=ROOT)
    assert "train" in done.stdout
    assert "typer" in modules
    assert not modules & {"torch", "ray", "mlflow", "numba", "pyarrow", "numpy"}


def test_the_engine_imports_without_ray_mlflow_or_fbgemm():
    blocked = "import sys; sys.modules.update(ray=None, mlflow=None, fbgemm_gpu=None, pydantic=None)"
    use = "import app.training.rank, app.embedding.gpu, app.embedding.tbe as tbe; assert not tbe.has_fbgemm()"
    done = subprocess.run([sys.executable, "-c", f"{blocked}; {use}"], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "torch pools instead" in done.stderr


@pytest.fixture
def folder(tmp_path):
    tree = click_config(write_clicks(tmp_path / "train.parquet")) | {"model": {}}
    (tmp_path / "run.yaml").write_text(json.dumps(tree))
    return tmp_path


def test_a_missing_column_is_found_before_ray_is_imported(folder):
    done = embank("train", "run.yaml", "data.label=click", cwd=folder, forked=True)
    assert done.returncode == 2
    assert "Its columns are: user, item, history, dwell, tags, price, clicked, bought." in done.stderr
    assert ("embank.cli" in done.modules, "ray" in done.modules) == (True, False)
    assert not (folder / "runs").exists()


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("train.epoch=2", "Did you mean train.epochs?"),
        ("cluster={workers: 1000, cpus_per_worker: 64, device: cpu}", "do not fit"),
        ("storage.cache_size=100", "a step needs about"),
        ("run.dir=run.yaml/inside", "run.dir: cannot write to"),
        ("mlflow.tracking_uri=./mlruns", "names a folder"),
    ],
)
def test_wrong_input_exits_with_2_and_one_line(folder, override, message):
    done = embank("train", "run.yaml", override, cwd=folder, forked=True)
    assert (done.returncode, done.stdout) == (2, "")
    (line,) = done.stderr.splitlines()
    assert message in line


def test_the_plan_command_prints_tables_or_json_and_starts_nothing(folder):
    done = embank("plan", "run.yaml", "cluster.workers=2", "storage.cache_size=3KiB", cwd=folder)
    assert (done.returncode, "ray" in done.modules, (folder / "runs").exists()) == (0, False, False)
    assert "tag_mean" in done.stdout
    assert "would raise the hit rate" in done.stdout.splitlines()[-1]
    report = json.loads(embank("plan", "run.yaml", "cluster.workers=4", "--hosts", 2, "--json", cwd=folder).stdout)
    assert [shard["host"] for shard in report["shards"]] == ["host 0", "host 0", "host 1", "host 1"]
    assert report["tables"]["item"]["row_bytes"] == 4 * (6 + 1)


def test_a_thread_that_dies_is_one_warning_and_fails_a_test_that_does_not_expect_it(tmp_path):
    write_clicks(tmp_path / "train.parquet")
    tree = click_config("train.parquet") | {"model": {"name": "careless:Model"}}
    (tmp_path / "run.yaml").write_text(json.dumps(tree))
    (tmp_path / "careless.py").write_text(
        "import threading\n"
        "for _ in range(2):\n"
        "    (thread := threading.Thread(target=lambda: {}['key'], name='helper')).start()\n"
        "    thread.join()\n"
    )
    done = embank("train", "run.yaml", cwd=tmp_path, expect_traceback=True, forked=True)
    warning, _ = done.stderr.splitlines()
    assert warning.startswith("The thread 'helper' has ended, and the rest of its work is not done.")
    assert warning.endswith("careless.py, line 3): KeyError: 'key'")
    with pytest.raises(AssertionError, match="unhandled exception"):
        check_output(done.stderr, expect_traceback=False)
