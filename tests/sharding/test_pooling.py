"""What the model receives, for rows whose values are known."""

import numpy as np
import pyarrow as pa
import pytest

from app.config import build_config
from app.sharding.plan import EVERY_SHARD, make_plan
from tests.support.clicks import click_config, write
from tests.support.ranks import train


def pooled(folder, tables, rows, *overrides, **columns):
    """Each feature's pooled numbers, in sample order, with tables of width 1 loaded from `rows`."""
    count = len(next(iter(columns.values())))
    pretrained = write(folder / "rows.parquet", id=list(rows), embedding=[[float(x)] for x in rows.values()])
    data = write(folder / "train.parquet", label=[1] * count, n=list(range(count)), **columns)
    tree = {
        "data": {"train": data, "label": "label", "dense": ["n"]},
        "tables": {name: {"dim": 1, "init_from": pretrained, **table} for name, table in tables.items()},
        "model": {"name": "tests.support.models:Recorder"},
    }
    trained = train(tree, *overrides, keys=[(name, row_id) for name in tables for row_id in rows])
    assert all(np.isfinite(row).all() for row in trained.rows.values())
    result = {}
    for training, dense, features in (call for model in trained.models for call in model.seen):
        for name, vectors in features.items() if training else ():
            for (sample,), (value,) in zip(dense, vectors, strict=True):
                result.setdefault(name, [None] * count)[int(sample)] = value
    return result


def test_a_row_wise_mean_is_taken_after_the_shards_are_added_up(tmp_path):
    plan = make_plan(build_config(click_config("unused", "row_wise")), range(2), [1] * 5)
    owners = plan.owners(0, np.arange(20))
    (a, b, *_), (c, *_) = (np.flatnonzero(owners == shard).tolist() for shard in (0, 1))
    table = {"features": ["ids"], "pooling": "mean", "sharding": "row_wise"}
    result = pooled(tmp_path, {"t": table}, {a: 2, b: 4, c: 9}, "cluster.workers=2", ids=[[a, b, c], [c]])
    assert result == {"ids": pytest.approx([5, 9])}


@pytest.mark.parametrize("sharding", ["table_wise", "row_wise"])
def test_one_feature_is_pooled_each_table_s_own_way(tmp_path, sharding):
    common = {"features": ["ids"], "sharding": sharding}
    tables = {
        "sum": common,
        "mean": {**common, "pooling": "mean"},
        "weighted": {**common, "weights": {"ids": "w"}},
        "weighted_mean": {**common, "weights": {"ids": "w"}, "pooling": "mean"},
    }
    ids, weights = [[2, 3], [], [2, 3], [2, 3]], pa.array([[2, 3], [], [0, 0], [1, -1]], pa.list_(pa.float32()))
    assert pooled(tmp_path, tables, {2: 2, 3: 3}, "cluster.workers=3", ids=ids, w=weights) == {
        "ids@sum": [5, 0, 5, 5],
        "ids@mean": [2.5, 0, 2.5, 2.5],
        "ids@weighted": [13, 0, 0, -1],
        "ids@weighted_mean": pytest.approx([2.6, 0, 0, 0]),
    }


def test_an_id_missing_from_a_frozen_table_adds_zeros_and_counts_in_the_length(tmp_path):
    table = {"features": ["ids"], "pooling": "mean", "frozen": True}
    assert pooled(tmp_path, {"t": table}, {1: 6}, ids=[[1, 99]]) == {"ids": [3]}


def test_auto_splits_a_table_that_would_overload_a_shard_and_spreads_the_others():
    tables = {name: {"dim": 8, "features": [name]} for name in ("busy", "huge", "a", "b")}
    tables["huge"]["rows"], tables["a"]["rows"] = 10**9, 10
    config = build_config({"data": {"train": "unused", "label": "y"}, "tables": tables})
    assert make_plan(config, range(2), [100, 1, 1, 1]).homes == [EVERY_SHARD, EVERY_SHARD, 0, 1]


def test_row_wise_shards_own_even_shares_of_strided_ids():
    plan = make_plan(build_config(click_config("unused", "row_wise")), range(3), [1] * 5)
    assert np.bincount(plan.owners(0, np.arange(30_000) * 3072)) == pytest.approx([10_000] * 3, rel=0.03)
