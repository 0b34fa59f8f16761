import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.metrics import roc_auc_score

from app.distributed.process_group import ProcessGroup
from app.metrics.grouped import GroupedAuc
from tests.support.ranks import on_threads

SAMPLE = st.tuples(
    st.sampled_from([-1, 0, 1, 2**62, 16]), st.integers(-3, 3), st.booleans(), st.sampled_from([0, 1, 2.5])
)


@settings(max_examples=40)
@given(st.lists(SAMPLE, max_size=60), st.sampled_from([1, 3]), st.sampled_from([4, 1000]))
def test_it_agrees_with_scikit_learn_however_little_fits_in_memory(samples, workers, most_sorted):
    columns = [np.array([sample[i] for sample in samples], kind) for i, kind in enumerate("qfff")]
    aucs, totals = [], []
    for group in set(columns[0]):
        _, logits, labels, weights = (column[(columns[0] == group) & (columns[3] > 0)] for column in columns)
        if len(set(labels)) == 2:
            aucs.append(roc_auc_score(labels, logits, sample_weight=weights))
            totals.append(weights.sum())

    def work(world):
        metric = GroupedAuc(ProcessGroup(world, "test"), Path(folder), most_sorted)
        metric.add(*(column[world.rank :: workers] for column in columns))
        return metric.compute()

    with tempfile.TemporaryDirectory() as folder:
        assert (
            on_threads(workers, work) == [pytest.approx(np.average(aucs, weights=totals)) if aucs else None] * workers
        )
