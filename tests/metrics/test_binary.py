import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import log_loss, roc_auc_score

from app.distributed.process_group import ProcessGroup
from app.metrics.binary import BinaryMetrics
from tests.support.ranks import on_threads


def measure(batches_by_rank, **options):
    def work(world):
        metrics = BinaryMetrics(**options)
        for logits, labels in batches_by_rank[world.rank]:
            metrics.add(np.array(logits, np.float32), np.array(labels, np.float32))
        return metrics.compute(ProcessGroup(world, "test"))

    return on_threads(len(batches_by_rank), work)[0]


def test_auc_is_over_all_workers_not_a_mean_of_theirs():
    assert measure([[([0.1, 0.2], [0, 1])], [([0.3, 0.4], [0, 1])]])["auc"] == 0.75


def test_workers_with_three_two_and_no_batches_score_everything():
    batch = ([-1, 1], [0, 1])
    assert measure([[batch] * 3, [batch] * 2, []]) == {
        "auc": 1,
        "logloss": pytest.approx(np.log1p(np.exp(-1))),
        "normalized_entropy": pytest.approx(np.log1p(np.exp(-1)) / np.log(2)),
        "calibration": pytest.approx(1),
        "samples": 10,
    }


def test_one_label_has_no_auc():
    assert measure([[([0.1, 0.2], [1, 1])]])["auc"] is None


@given(st.lists(st.tuples(st.sampled_from([-0.0, 0.0, 1.5]) | st.floats(-9, 9, width=32), st.booleans())))
def test_metrics_agree_with_scikit_learn_on_ties(samples):
    logits, labels = map(np.array, zip(*samples, (0.0, False), (1.5, True), strict=True))
    result = measure([[(logits, labels)]])
    assert result["auc"] == pytest.approx(roc_auc_score(labels, logits), abs=1e-12)
    assert result["logloss"] == pytest.approx(log_loss(labels, 1 / (1 + np.exp(-logits))))


def test_merging_near_scores_stays_close_and_does_not_depend_on_the_workers():
    rng = np.random.default_rng(0)
    labels = rng.integers(2, size=60_000)
    logits = (-3 + 0.01 * (rng.normal(size=60_000) + labels)).astype(np.float32)
    batches = list(zip(np.split(logits, 30), np.split(labels, 30), strict=True))
    one, three = measure([batches], max_bins=2000), measure([batches[:1], batches[1:9], batches[9:]], max_bins=2000)
    assert one["auc"] == three["auc"] == pytest.approx(roc_auc_score(labels, logits), abs=1e-5)
