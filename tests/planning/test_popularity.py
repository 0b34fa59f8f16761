import numpy as np
import pytest

from app.planning.popularity import RATES, fewest_ids, fit_popularity
from benchmarks.workload import zipf

DRAWS = {
    "uniform": lambda rng, count: rng.integers(300_000, size=count),
    "steep": lambda rng, count: zipf(rng, 10**9, count, 1.3),
    "flat": lambda rng, count: zipf(rng, 10**6, count, 1.05),
    "few": lambda rng, count: rng.integers(40, size=count),
    "never twice": lambda rng, count: np.arange(count),
    "in bursts": lambda rng, count: np.arange(count) // 50,
}


@pytest.mark.parametrize("kind", DRAWS)
def test_a_twentieth_of_the_ids_predicts_how_many_are_distinct(kind):
    ids = DRAWS[kind](np.random.default_rng(0), 20 * 32 * 4000)
    blocks = np.concatenate([np.unique(block) for block in ids.reshape(-1, 4000)[:32]])
    seen, truth = np.bincount(np.unique(blocks, return_counts=True)[1], minlength=33), len(np.unique(ids))
    rows = fit_popularity(seen, 10**6 if kind == "flat" else np.inf)
    assert rows @ -np.expm1(-RATES * 20 * 32) == pytest.approx(truth, rel=0.15)
    assert truth / 4 < fewest_ids(seen, 20) < truth * 1.05
