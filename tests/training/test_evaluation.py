import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from app.tracking.events import Evaluated, Progress
from tests.support.clicks import click_config, write_clicks
from tests.support.formulas import log_loss, roc_auc_score
from tests.support.optional import on_first_use
from tests.support.plain import PlainModel
from tests.support.ranks import assert_same_bits, train

inspect_run = on_first_use("app.checkpoint.inspection", "inspect_run")


def evaluate_saved(run_dir, scratch):
    """Serving is imported here, since the GPU tests in this file run without its packages."""
    from app.serving.batch.evaluation import evaluate
    from app.serving.batch.tasks import score_here
    from app.serving.trained import Trained

    return evaluate(Trained.find(run_dir), None, scratch, score_here)


@pytest.fixture
def tree(tmp_path):
    """The eval data has each sample twice, so that scores tie, and a group with one class."""
    table = pq.read_table(write_clicks(tmp_path / "eval.parquet", samples=100, seed=1)).take(np.arange(200) % 100)
    rng = np.random.default_rng(0)
    clicked, shop = rng.integers(2, size=200), np.arange(200) % 7
    clicked[shop == 3] = 1
    table = table.drop_columns("clicked").append_column("clicked", [clicked]).append_column("w", [rng.random(200)])
    pq.write_table(table.append_column("shop", pa.array(shop, mask=shop == 5)), tmp_path / "eval.parquet")
    tree = click_config(write_clicks(tmp_path / "train.parquet"))
    tree["data"] |= {"eval": str(tmp_path / "eval.parquet"), "group": "shop"}
    return tree


def evaluations(trained):
    return {event.step: event.metrics for event in trained.events if isinstance(event, Evaluated)}


@pytest.mark.parametrize(("workers", "weighted"), [(1, False), (3, False), (3, True)])
def test_every_metric_agrees_with_its_formula_in_training_and_afterwards(tree, tmp_path, workers, weighted):
    logits, labels = map(np.array, PlainModel(tree).train().score(tree["data"]["eval"]))
    logits, table = np.tile(logits[:100], 2), pq.read_table(tree["data"]["eval"])
    weights, chances = table["w"].to_numpy() if weighted else np.ones(200), 1 / (1 + np.exp(-logits))
    groups = [np.arange(200) % 7 == shop for shop in (0, 1, 2, 4, 6)]
    aucs = [roc_auc_score(labels[own], logits[own], sample_weight=weights[own]) for own in groups]
    loss, rate = log_loss(labels, chances, sample_weight=weights), np.average(labels, weights=weights)
    expected = {
        "auc": roc_auc_score(labels, logits, sample_weight=weights),
        "grouped_auc": np.average(aucs, weights=[weights[own].sum() for own in groups]),
        "logloss": loss,
        "normalized_entropy": loss / log_loss(labels, [rate] * 200, sample_weight=weights),
        "calibration": np.average(chances, weights=weights) / rate,
        "samples": 200,
    }
    if weighted:
        rows = pq.read_table(tree["data"]["train"])
        pq.write_table(rows.append_column("w", [np.ones(len(rows))]), tree["data"]["train"])
        tree["data"]["sample_weight"] = "w"
    trained = train(tree, f"cluster.workers={workers}", f"run.dir={tmp_path}/run")
    assert trained.summary.eval == pytest.approx(expected, abs=1e-4)
    afterwards = evaluate_saved(f"{tmp_path}/run", tmp_path)
    assert afterwards == pytest.approx(expected | {"step": 20}, abs=1e-4)


@pytest.mark.parametrize("layout", ["cluster.workers=1", "cluster={workers: 1, shard_actors: 2}"])
def test_evaluating_on_the_way_changes_no_bit_and_sees_that_step_s_model(tree, layout, device):
    keys = {*PlainModel(tree).train().rows, *(("user", row) for row in range(300))}
    options = layout, "storage.cache_size=7KiB", "model.options={dropout: 0.2, batch_norm: true}", "data.shuffle=true"
    watched = train(tree, *options, "eval.every_steps=6", keys=keys, device=device)
    assert_same_bits(watched, train(tree, *options, keys=keys, device=device))
    assert list(evaluations(watched)) == [6, 12, 18]
    assert evaluations(watched)[12] == train(tree, *options, "train.max_steps=12", device=device).summary.eval


def test_early_stopping_ends_at_the_best_checkpoint_through_any_restart(tree, tmp_path):
    options = (
        "train.epochs=9",
        "eval={every_steps: 3, patience: 4, metric: logloss}",
        "checkpoint={every_steps: 2, keep: 1}",
    )
    whole = train(tree, *options, "cluster.workers=2", f"run.dir={tmp_path}/whole")
    losses = {step: metrics["logloss"] for step, metrics in evaluations(whole).items()}
    best = min(losses, key=losses.get)
    assert (whole.summary.steps, whole.summary.stopped_at, max(losses)) == (best, best + 12, best + 12)
    assert [x["step"] for x in inspect_run(f"{tmp_path}/whole", verify=True)["checkpoints"]] == [best]
    scored = evaluate_saved(f"{tmp_path}/whole", tmp_path)
    assert scored["logloss"] == pytest.approx(losses[best], abs=1e-6) == whole.summary.eval["logloss"]

    again = train(tree, *options, f"run.dir={tmp_path}/whole")
    assert (again.summary.steps, any(isinstance(event, Progress) for event in again.events)) == (best, False)
    train(tree, *options, "cluster.workers=2", f"run.dir={tmp_path}/parts", f"train.max_steps={best + 6}")
    resumed = train(tree, *options, "cluster.workers=2", f"run.dir={tmp_path}/parts")
    assert (resumed.summary.stopped_at, resumed.summary.eval) == (best + 12, whole.summary.eval)


def test_a_run_s_held_out_rows_are_found_again(tree, tmp_path):
    del tree["data"]["eval"], tree["data"]["group"]
    trained = train(tree, "data.holdout=0.3", "run.seed=5", f"run.dir={tmp_path}/run")
    scored = evaluate_saved(f"{tmp_path}/run", tmp_path)
    assert scored == pytest.approx(trained.summary.eval | {"step": trained.summary.steps}, abs=1e-5)
