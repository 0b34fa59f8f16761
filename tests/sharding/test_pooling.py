"""What the model receives, for rows whose values are known."""

import numpy as np
import pyarrow as pa
import pytest
import torch

from app.distributed.process_group import ProcessGroup
from app.kernels.hashing import partitions_of
from app.sharding.plan import TablePlacement
from tests.support.clicks import write
from tests.support.ranks import train

SHARDINGS = ["table_wise", "row_wise", "table_row_wise", "replicated"]


def pooled(folder, tables, rows, *overrides, hosts=None, **columns):
    """Each feature's pooled numbers, in sample order, with tables (of width 1, unless they say) loaded from `rows`."""
    count = len(next(iter(columns.values())))
    pretrained = write(
        folder / "rows.parquet", id=list(rows), embedding=[np.array(x, float, ndmin=1) for x in rows.values()]
    )
    data = write(folder / "train.parquet", label=[1] * count, n=list(range(count)), **columns)
    tree = {
        "data": {"train": data, "label": "label", "dense": ["n"]},
        "tables": {name: {"dim": 1, "init_from": pretrained, **table} for name, table in tables.items()},
        "model": {"name": "tests.support.models:Recorder"},
    }
    trained = train(tree, *overrides, hosts=hosts, keys=[(name, row_id) for name in tables for row_id in rows])
    assert all(np.isfinite(row).all() for row in trained.rows.values())
    result = {}
    for training, dense, features in (call for model in trained.models for call in model.seen):
        for name, vectors in features.items() if training else ():
            for (sample,), vector in zip(dense, vectors, strict=True):
                result.setdefault(name, [None] * count)[int(sample)] = vector if len(vector) > 1 else vector[0]
    return result


@pytest.mark.parametrize("sharding", ["row_wise", "table_row_wise"])
def test_a_mean_is_taken_after_the_shards_are_added_up(tmp_path, sharding):
    owners = TablePlacement(sharding, (0, 1)).owners(0)[partitions_of(np.arange(20))]
    (a, b, *_), (c, *_) = (np.flatnonzero(owners == shard).tolist() for shard in (0, 1))
    table = {"features": ["ids"], "pooling": "mean", "sharding": sharding}
    result = pooled(tmp_path, {"t": table}, {a: 2, b: 4, c: 9}, "cluster.workers=2", ids=[[a, b, c], [c]])
    assert result == {"ids": pytest.approx([5, 9])}


@pytest.mark.parametrize("sharding", SHARDINGS)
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


def test_row_wise_shards_own_even_shares_of_strided_ids():
    owners = TablePlacement("row_wise", (0, 1, 2)).owners(0)[partitions_of(np.arange(30_000) * 3072)]
    assert np.bincount(owners) == pytest.approx([10_000] * 3, rel=0.03)


def test_one_vector_a_bag_leaves_the_host_of_a_table_row_wise_table(tmp_path, monkeypatch):
    crossing, real = [], ProcessGroup.all_to_all

    def counting(process_group, outgoing, *others):
        if outgoing[0].dtype == torch.float32:
            crossing.extend(part.numel() for to, part in enumerate(outgoing) if to // 3 != process_group.rank // 3)
        return real(process_group, outgoing, *others)

    monkeypatch.setattr(ProcessGroup, "all_to_all", counting)
    for sharding, vectors in (("table_row_wise", 30), ("row_wise", 180), ("replicated", 0)):
        crossing.clear()
        table = {"features": ["ids"], "sharding": sharding, "exchange": "pooled"}
        pooled(tmp_path, {"t": table}, {1: 1}, "cluster.workers=6", hosts="aaabbb", ids=[list(range(20))] * 60)
        assert sum(crossing) == 2 * vectors  # There, and back as gradients.


@pytest.mark.parametrize("sharding", SHARDINGS)
def test_pooled_vectors_agree_with_torchrec(tmp_path, sharding):
    torchrec, rng = pytest.importorskip("torchrec"), np.random.default_rng(0)
    rows, bags = rng.normal(size=(40, 6)).astype(np.float32), [rng.integers(40, size=n % 5) for n in range(23)]
    weights = [rng.random(len(bag), np.float32) for bag in bags]
    common = {"dim": 6, "features": ["ids"], "sharding": sharding}
    tables = {"sum": common, "mean": common | {"pooling": "mean"}, "weighted": common | {"weights": {"ids": "w"}}}
    ours = pooled(tmp_path, tables, dict(enumerate(rows)), "cluster.workers=4", hosts="aabb", ids=bags, w=weights)
    features = torchrec.KeyedJaggedTensor(
        ["ids"],
        *(torch.from_numpy(np.concatenate(lists)) for lists in (bags, weights)),
        lengths=torch.tensor(list(map(len, bags))),
    )
    for name in tables:
        pooling = torchrec.PoolingType.MEAN if name == "mean" else torchrec.PoolingType.SUM
        config = torchrec.EmbeddingBagConfig(40, 6, name, feature_names=["ids"], pooling=pooling)
        theirs = torchrec.EmbeddingBagCollection([config], is_weighted=name == "weighted")
        theirs.embedding_bags[name].weight.data = torch.from_numpy(rows)
        np.testing.assert_allclose(ours[f"ids@{name}"], theirs(features)["ids"].detach(), atol=1e-6)
