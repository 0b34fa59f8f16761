"""`embank.evaluate`, `predict`, `export` and `load`."""

import gc
import json
import os
import pty
import shutil
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.dataset as ds
import pyarrow.parquet as pq
import pytest
import torch
from sklearn.metrics import log_loss, roc_auc_score

import embank
from app.serving.batch import kept_columns
from app.serving.exports import from_checkpoint
from tests.support.clicks import click_config, write_clicks
from tests.support.plain import id_of, splitmix
from tests.support.process_state import process_state
from tests.support.ranks import train
from tests.support.servers import ROOT

FRAMES = {
    "table": lambda table: table,
    "dataset": lambda table: ds.dataset(table.to_batches(40)),
    "pandas": lambda table: table.to_pandas().assign(unread=object()),
    "polars": pl.from_arrow,
}


@pytest.mark.parametrize("kind", FRAMES)
def test_a_frame_scores_as_in_plain_pytorch_and_leaves_no_file(shop, tmp_path, kind):
    frame = FRAMES[kind](shop.rows)
    table = embank.predict(shop.folder / "export", frame, keep="item", scratch=tmp_path)
    assert (table.column_names, table["item"]) == (["item", "score"], shop.rows["item"])
    np.testing.assert_allclose(table["score"], shop.scores, atol=1e-5)
    np.testing.assert_allclose(embank.load(shop.folder / "export").predict(frame)["score"], shop.scores, atol=1e-5)
    assert list(tmp_path.iterdir()) == []


def test_a_run_scores_a_path_into_a_table_or_a_file(shop, tmp_path):
    table = embank.predict(str(shop.folder / "run"), shop.folder / "new.parquet")
    assert table.column_names == ["score"]
    np.testing.assert_allclose(table["score"], shop.scores, atol=1e-5)
    assert embank.predict(shop.folder / "run", shop.rows, tmp_path / "scores.parquet") == len(table)
    assert pq.read_table(tmp_path / "scores.parquet") == table


def test_the_metrics_of_a_frame_and_of_its_file_are_scikit_learn_s(shop, tmp_path):
    labelled = write_clicks(tmp_path / "labelled.parquet", samples=150, seed=1)
    frame = pd.read_parquet(labelled)
    metrics = embank.evaluate(shop.folder / "export", frame)
    assert metrics["auc"] == pytest.approx(roc_auc_score(frame["clicked"], shop.scores), abs=1e-3)
    assert metrics["logloss"] == pytest.approx(log_loss(frame["clicked"], shop.scores), abs=1e-5)
    known = [("user", int(user)) in shop.plain.rows for user in frame["user"].dropna()]
    assert (metrics["samples"], metrics["step"], metrics["ids_with_row"]["user"]) == (150, 20, np.mean(known))
    of_file = json.loads(json.dumps(embank.evaluate(shop.folder / "run", labelled)))
    assert of_file.pop("ids_with_row") == metrics.pop("ids_with_row")
    assert of_file == pytest.approx(metrics, abs=1e-6)


def test_an_export_takes_its_options_and_the_strings_of_a_frame(shop, tmp_path):
    frame = pd.read_parquet(shop.folder / "train.parquet")
    assert embank.export(shop.folder / "run", tmp_path / "half", dtype="float16", data=frame) is None
    stored = pq.read_table(tmp_path / "half/tables/tag_sum")
    assert set(stored["id"].to_pylist()) == set(frame["tags"].explode().dropna())
    assert stored["embedding"].type.value_type == pa.float16()


@pytest.mark.parametrize("model", ["run", "export"])
def test_rows_are_plain_pytorch_s_however_an_id_is_spelled(shop, tmp_path, model):
    def expected(table, ids, dim):
        rows = [shop.plain.rows.get((table, id_of(x)), torch.zeros(dim)) for x in ids]
        return torch.stack(rows).numpy()

    with embank.load(shop.folder / model, scratch=tmp_path) as loaded:
        assert (loaded.step, loaded.dims) == (20, {"user": 4, "item": 6, "tag_sum": 4, "tag_mean": 4})
        mixed = [2, "sku-9", "1", 2.0, " 3.0", None, 2**64 - 1]
        vectors = loaded.rows("item", mixed)
        assert vectors.dtype == np.float32
        np.testing.assert_allclose(vectors, expected("item", [2, "sku-9", 1, 2, 3, -1, -1], 6), atol=1e-5)
        assert loaded.has_rows("item", mixed).tolist() == [True, False, True, True, True, False, False]
        for kind in (tuple, np.array, torch.tensor, pd.Series, pl.Series, pa.array, lambda x: pa.chunked_array([x])):
            np.testing.assert_allclose(loaded.rows("item", kind([3, 1, 3])), expected("item", [3, 1, 3], 6), atol=1e-5)
        tags = ["tag7", "tag150"]
        np.testing.assert_allclose(loaded.rows("tag_sum", np.array(tags)), expected("tag_sum", tags, 4), atol=1e-5)
        assert loaded.rows("user", []).shape == (0, 4)
        np.testing.assert_allclose(loaded.predict(shop.rows)["score"], shop.scores, atol=1e-5)
    assert list(tmp_path.iterdir()) == []
    with pytest.raises(embank.InputError, match="The model is closed"):
        loaded.rows("item", [1])


def test_a_loaded_run_outlives_its_folder_and_hashes_ids_as_training_did(tmp_path):
    tree = click_config(write_clicks(tmp_path / "train.parquet", samples=48))
    tree["tables"] = {"tag": {"dim": 4, "features": ["tags"], "rows": 7, "hash": True}}
    trained = train(tree, f"run.dir={tmp_path}/run", keys=[("tag", row) for row in range(7)])
    loaded = embank.load(tmp_path / "run", scratch=tmp_path / "scratch")
    shutil.rmtree(tmp_path / "run")
    ids = ["tag1", "tag2", 12345]
    expected = [trained.rows["tag", splitmix(id_of(x) % 2**64) % 7] for x in ids]
    np.testing.assert_array_equal(loaded.rows("tag", ids), expected)
    del loaded
    gc.collect()
    assert list((tmp_path / "scratch").iterdir()) == []


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda run, rows: embank.predict(run, rows.drop_columns("user")), "the frame has no column 'user'"),
        (lambda run, rows: embank.predict(run, rows.to_pydict()), "data is of type dict. Give a path, an Arrow table"),
        (lambda run, rows: embank.predict(run, rows.slice(0, 0)), "the frame has no rows"),
        (lambda run, rows: embank.predict(run, rows, keep=["score"]), "also the output's column"),
        (lambda run, rows: embank.predict(run, rows, keep=[1]), "Give a list of column names"),
        (lambda run, rows: embank.predict(run, rows, workers=0), "workers is 0. Give a number from 1"),
        (lambda run, rows: embank.predict(run, rows, scratch="s3://a/b"), "Give a local folder"),
        (lambda run, rows: embank.predict(rows, run), "The model is of type Table"),
        (lambda run, rows: embank.predict(run / "files", rows), "holds no checkpoint and no export"),
        (lambda run, rows: embank.evaluate(run, rows), "data.label: the frame has no column 'clicked'"),
        (lambda run, rows: embank.evaluate(run), "names no data to evaluate on"),
        (lambda run, rows: embank.evaluate(run, encoding="utf-8"), "Give DATA too"),
        (lambda run, rows: embank.export(run, run.parent / "export"), "exists, and something may be reading it"),
        (lambda run, rows: embank.export(run, run.parent / "x", dtype="int4"), "Give one of 'float32', 'float16'"),
        (lambda run, rows: embank.export(run, run.parent / "x", since="8"), "since is '8'"),
        (lambda run, rows: embank.export(run, run.parent / "x", since=8, log_model=True), "cannot be logged"),
        (lambda run, rows: embank.load(run).rows("items", [1]), "no table 'items'. Did you mean 'item'"),
        (lambda run, rows: embank.load(run).rows("item", "sku-9"), "ids is a single str"),
        (lambda run, rows: embank.load(run).rows("item", np.ones((2, 2), int)), "Give a flat list"),
        (lambda run, rows: embank.load(run).rows("item", [1, object()]), "objects that are not ids"),
        (lambda run, rows: embank.load(run).rows("item", [1, 2.5]), r"ids\[1\]: 2.5 is not an exact whole number"),
        (lambda run, rows: embank.load(run).predict("rows.parquet"), "or call embank.predict"),
    ],
)
def test_wrong_input_is_refused(shop, call, message):
    with pytest.raises(embank.InputError, match=message):
        call(shop.folder / "run", shop.rows)


def test_a_bad_cell_is_named_by_its_row_in_the_frame(shop):
    frame = shop.rows.to_pandas()
    frame.loc[120, "price"] = np.inf
    with pytest.raises(embank.InputError, match=r"^The frame, row 120, column 'price'"):
        embank.predict(shop.folder / "export", frame)


def test_threads_score_at_once_and_leave_the_process_as_it_was(shop):
    before = process_state()
    with ThreadPoolExecutor(3) as pool:
        tables = list(pool.map(embank.predict, [shop.folder / x for x in ("run", "export", "run")], [shop.rows] * 3))
    assert process_state() == before
    for table in tables:
        np.testing.assert_allclose(table["score"], shop.scores, atol=1e-5)


@pytest.mark.parametrize("work", ["table", "file", "export"])
def test_ctrl_c_leaves_nothing_behind_though_its_traceback_is_kept(shop, tmp_path, monkeypatch, work):
    def interrupt(*_):
        signal.raise_signal(signal.SIGINT)

    run, out = shutil.copytree(shop.folder / "run", tmp_path / "run"), tmp_path / "out"
    (scratch := tmp_path / "scratch").mkdir()
    files, threads, before = set(tmp_path.rglob("*")), set(threading.enumerate()), process_state()
    monkeypatch.setattr(
        *((from_checkpoint, "encode") if work == "export" else (kept_columns.KeptColumns, "widened")), interrupt
    )
    calls = {
        "table": lambda: embank.predict(run, shop.rows, keep=["item"], scratch=scratch),
        "file": lambda: embank.predict(run, shop.rows, out, keep=["item"], scratch=scratch),
        "export": lambda: embank.export(run, out, data=shop.rows, scratch=scratch),
    }
    with pytest.raises(KeyboardInterrupt) as kept:
        calls[work]()
    assert (set(tmp_path.rglob("*")), process_state()) == (files, before)
    for thread in set(threading.enumerate()) - threads:
        thread.join(60)
        assert not thread.is_alive(), (thread, kept)


_FRESH = """
import logging, os, signal, sys, warnings

def state():
    signals = [signal.getsignal(number) for number in signal.valid_signals()]
    return dict(os.environ), signals, [*logging.root.handlers], logging.root.level, [*warnings.filters], [*sys.path]

before = state()
import embank
run, data, out = sys.argv[1:]
functions = [getattr(embank, name) for name in ("evaluate", "predict", "export", "load", "LoadedModel")]
assert not {"torch", "numpy", "pyarrow"} & set(sys.modules)
assert embank.load(run).rows("item", [1, "a"]).shape == (2, 6)
assert len(embank.predict(run, data)) == embank.evaluate(run, data)["samples"]
assert not {"ray", "mlflow", "fbgemm_gpu", "deltalake", "torch._dynamo"} & set(sys.modules)
embank.export(run, out)
assert "ray" not in sys.modules and state() == before
"""


def test_a_fresh_process_imports_only_what_it_needs_stays_unchanged_and_shows_bars_on_a_terminal(shop, tmp_path):
    screen, terminal = pty.openpty()
    arguments = shop.folder / "run", shop.folder / "train.parquet", tmp_path / "export"
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("MLFLOW", "TORCH"))}
    environment |= {"TERM": "xterm", "COLUMNS": "100", "MLFLOW_DISABLE_TELEMETRY": "true"}
    with subprocess.Popen(
        [sys.executable, "-c", _FRESH, *arguments], cwd=ROOT, env=environment, stderr=terminal
    ) as job:
        os.close(terminal)
        shown = b""
        with open(screen, "rb", buffering=0) as output, suppress(OSError):  # How a terminal says that it has ended.
            while piece := output.read(4096):
                shown += piece
    assert job.returncode == 0, shown.decode()
    assert all(text in shown.decode() for text in ("Exported", "Scored", "475 of 475 rows", "━"))
