import numpy as np
import pytest
import xxhash
from sklearn import metrics

from tests.support import formulas


def test_the_formulas_that_other_tests_rely_on_agree_with_xxhash_and_scikit_learn():
    rng = np.random.default_rng(0)
    for data in map(rng.bytes, range(100)):
        assert formulas.xxh64(data) == xxhash.xxh64_intdigest(data)
    labels, chances = rng.integers(2, size=50), rng.integers(1, 10, 50) / 10
    for name in ("roc_auc_score", "log_loss"):
        for weights in (None, rng.random(50)):
            ours, theirs = (getattr(x, name)(labels, chances, sample_weight=weights) for x in (formulas, metrics))
            assert ours == pytest.approx(theirs, rel=1e-12)
