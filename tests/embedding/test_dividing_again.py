import weakref

from app.embedding.tier import Tier
from tests.support.clicks import write
from tests.support.ranks import train


def test_the_old_rows_are_freed_before_the_cache_is_divided_again(tmp_path, monkeypatch, device):
    made, storages, alive = Tier.__init__, [], []

    def watched(tier, layout, backend, capacity):
        made(tier, layout, backend, capacity)
        if capacity:
            storages.extend(weakref.ref(rows.untyped_storage()) for rows in (tier.weights, tier.state))
            alive.append(sum(storage().nbytes() for storage in storages if storage() is not None))

    monkeypatch.setattr(Tier, "__init__", watched)
    few, many = [[0]] * 3, [list(range(50))] * 3  # First one table needs most of the cache, and then the other.
    data = write(tmp_path / "a.parquet", a=many + few, b=few + many, y=[0] * 6)
    tree = {
        "data": {"train": data, "label": "y", "shuffle": False},
        "tables": {"a": {"dim": 4, "features": ["a"]}, "b": {"dim": 4, "features": ["b"], "optimizer": "adagrad"}},
        "train": {"batch_size": 1},
    }
    train(tree, "storage.cache_size=1700", device=device)
    assert len(alive) == 4
    assert max(alive) <= 1700
