import pytest

from app.tracking.curves import corrected_curve
from app.tracking.events import Planned, hit_rate, summed
from tests.support.ranks import train


@pytest.mark.slow
def test_a_run_on_bursts_of_ids_predicts_the_hit_rate_of_a_larger_cache(movielens):
    def measure(cache_size):
        trained = train(movielens, f"storage.cache_size={cache_size}", "model.options={bottom: [], top: []}")
        return next(event for event in trained.events if isinstance(event, Planned)).outlook, trained.summary.tables

    outlook, tables = measure(2**17)
    curve = corrected_curve(outlook, 2**17, summed(tables))
    assert curve[2**17] == hit_rate(summed(tables))
    assert list(curve.values()) == sorted(curve.values())
    larger = next(size for size in curve if size > 1.2 * 2**17)
    assert abs(curve[larger] - hit_rate(summed(measure(larger)[1]))) < 0.05
