import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from app.errors import InputError
from app.serving.batch.evaluation import evaluate
from app.serving.batch.tasks import score_here
from app.serving.runtime.scorer import Scorer
from app.serving.trained import Trained
from tests.support.clicks import click_config, write, write_clicks
from tests.support.formats import save
from tests.support.plain import PlainModel
from tests.support.ranks import train
from tests.support.servers import ROOT


@pytest.mark.parametrize("model", ["run", "export"])
def test_scores_are_plain_pytorch_s_in_the_input_s_order(shop, scored, model):
    table = scored(shop.folder / model, shop.folder / "new.parquet", ["history", "user"])
    assert table.select(["history", "user"]).to_pylist() == shop.rows.select(["history", "user"]).to_pylist()
    np.testing.assert_allclose(table["score"], shop.scores, atol=1e-5)


def test_text_scores_alike_and_its_kept_ids_are_integers(shop, scored, tmp_path):
    table = scored(shop.folder / "export", save(shop.rows, tmp_path, "csv.gz"), ["item"])
    assert table["item"] == shop.rows["item"]
    np.testing.assert_allclose(table["score"], shop.scores, atol=1e-5)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["rows.csv.gz", "scores.parquet"]


def test_an_id_past_the_table_s_rows_scores_as_an_unseen_one(shop):
    rows = [shop.rows.to_pylist()[0] | {"user": user} for user in (10**9, None)]
    first, second = Scorer(shop.folder / "export").predict(pa.Table.from_pylist(rows, shop.rows.schema))["score"]
    assert first == second


def test_the_command_scores_a_small_job_without_ray(shop, tmp_path):
    command = [
        sys.executable,
        "-X",
        "importtime",
        "-m",
        "app",
        "predict",
        shop.folder / "run",
        shop.folder / "new.parquet",
    ]
    done = subprocess.run(
        [*command, tmp_path / "a.parquet", "--keep", "user", "--keep", "item"], cwd=ROOT, capture_output=True, text=True
    )
    assert (done.returncode, done.stdout) == (0, ""), done.stderr[-2000:]
    assert "ray" not in {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert pq.read_schema(tmp_path / "a.parquet").names == ["user", "item", "score"]


def test_several_labels_and_fitted_transforms_score_as_in_training(tmp_path, scored):
    tree = click_config(data := write_clicks(tmp_path / "a.parquet")) | {"model": {"options": {"top": [8]}}}
    other = write_clicks(tmp_path / "b.parquet", samples=90, seed=3)
    tree["data"] |= {"label": ["clicked", "bought"], "eval": other, "transforms": {"price": "standardise"}}
    tree["tables"]["cost"] = {"dim": 4, "features": ["price"], "buckets": 6, "dtype": "bfloat16"}
    tree["tables"]["tag_sum"] |= {"rows": 17, "hash": True, "last": 1}
    expected = train(tree, f"run.dir={tmp_path}/run").summary.eval["labels"]
    Path(data).unlink()
    metrics, table = (
        evaluate(Trained.find(f"{tmp_path}/run"), None, tmp_path, score_here),
        scored(tmp_path / "run", other),
    )
    assert table["score"] == table["score_clicked"]
    for label in expected:
        assert metrics["labels"][label] == pytest.approx(expected[label], abs=1e-5)
        chances, truth = table[f"score_{label}"].to_numpy(), pq.read_table(other)[label].to_numpy()
        assert -np.log(np.where(truth, chances, 1 - chances)).mean() == pytest.approx(
            expected[label]["logloss"], abs=1e-5
        )


def test_a_version_1_checkpoint_scores(scored):
    folder = ROOT / "tests/checkpoint/version_1"
    plain, rows = (
        PlainModel(click_config(folder / "train.parquet")),
        pq.read_table(folder / "train.parquet").to_pylist(),
    )
    for step in range(3):
        plain.step(rows[24 * step : 24 * step + 24])
    expected = 1 / (1 + np.exp(-plain.score(folder / "train.parquet")[0]))
    np.testing.assert_allclose(scored(folder / "run", folder / "train.parquet")["score"], expected, atol=1e-5)


def test_a_failure_names_its_cause_and_leaves_the_earlier_output(shop, scored, tmp_path):
    before, rows = scored(shop.folder / "export", shop.folder / "new.parquet"), shop.rows.to_pydict()
    rows["price"][120] = float("inf")
    with pytest.raises(InputError, match=r"bad.parquet, row 120, column 'price'"):
        scored(shop.folder / "export", write(tmp_path / "bad.parquet", 50, **rows))
    with pytest.raises(InputError, match=r"--keep: .* has no column 'uzer'. Did you mean 'user'"):
        scored(shop.folder / "export", shop.folder / "new.parquet", ["uzer"])
    with pytest.raises(InputError, match="is a folder, or a part of the data"):
        scored(shop.folder / "export", tmp_path)
    with pytest.raises(InputError, match="holds no checkpoint and no export"):
        scored(tmp_path, shop.folder / "new.parquet")
    assert pq.read_table(tmp_path / "scores.parquet") == before
    assert sorted(path.name for path in tmp_path.iterdir()) == ["bad.parquet", "scores.parquet"]
