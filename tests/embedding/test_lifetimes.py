"""Admission and expiry."""

import collections

import numpy as np
import pytest
import torch

from app.embedding.admission import Admission
from app.storage.disk import Disk
from app.storage.layout import RowLayout
from app.storage.store import Store
from tests.support.clicks import click_config, write_clicks
from tests.support.plain import PlainModel
from tests.support.ranks import assert_same_bits, train

TINY = "storage.cache_size=7KiB"


@pytest.fixture(scope="module")
def case(tmp_path_factory):
    tree = click_config(data := write_clicks(tmp_path_factory.mktemp("lifetimes") / "a.parquet"))
    keys = list(PlainModel(tree).train().rows)
    tree["tables"]["user"] |= {"expire_after_steps": 1}
    tree["tables"]["item"] |= {"admit_after": 2, "expire_after_steps": 3}
    tree["tables"]["tag_sum"] |= {"admit_after": 3}
    tree["tables"]["tag_mean"] |= {"expire_after_steps": 6}
    tree["train"]["clip_norm"], tree["data"]["eval"] = 0.2, data
    return tree, keys, PlainModel(tree).train()


@pytest.mark.parametrize(
    "options",
    [
        ["storage.lookahead=0"],
        [TINY, "storage.lookahead=9", "storage.bulk_init_chunk_size=1KiB", "storage.host_cache_size=2KiB"],
        [TINY, "cluster.workers=3", "tables.item.sharding=row_wise", "tables.user.sharding=replicated"],
        ["cluster={workers: 2, shard_actors: 2}", "tables.tag_sum.sharding=row_wise", "train.accumulation_steps=2"],
    ],
)
def test_rows_come_and_go_as_in_plain_pytorch(case, options, device):
    tree, keys, expected = case
    trained = train(tree, *options, keys=keys, device=device)
    assert 50 < len(expected.rows) < len(keys) / 2
    torch.testing.assert_close({k: torch.tensor(x) for k, x in trained.rows.items()}, expected.rows, rtol=0, atol=1e-5)
    torch.testing.assert_close(trained.dense, expected.model.state_dict(), rtol=0, atol=1e-5)
    counted = {name: counts["rows"] for name, counts in trained.summary.tables.items()}
    assert counted == collections.Counter(name for name, _ in expected.rows)
    logits, labels = map(torch.tensor, expected.score(tree["data"]["eval"]))
    loss = torch.nn.functional.binary_cross_entropy_with_logits(logits, labels.float())
    assert trained.summary.eval["logloss"] == pytest.approx(loss.item(), abs=1e-5)


def test_counters_and_ages_survive_restarts_and_resharding(case, tmp_path):
    (tree, keys, expected), run = case, f"run.dir={tmp_path}/run"
    options = "embedding.dtype=bfloat16", "checkpoint.every_steps=2"
    train(tree, *options, run, "train.max_steps=7", TINY, "embedding.offload_optimizer_state=false")
    resumed, whole = train(tree, *options, run, keys=keys), train(tree, *options, keys=keys)
    assert_same_bits(resumed, whole)
    assert resumed.summary.tables["item"]["rows"] == whole.summary.tables["item"]["rows"]

    split = "tables.item.sharding=row_wise", "tables.tag_sum.sharding=row_wise", f"run.dir={tmp_path}/split"
    train(tree, *split, "cluster.workers=3", "train.max_steps=9")
    assert train(tree, *split, "cluster.workers=2", keys=keys).rows.keys() == expected.rows.keys()


def test_full_counters_forget_the_oldest_ids_whatever_their_order_and_admit_none_early():
    rng, first, second = np.random.default_rng(0), Admission(3, 8192), Admission(3, 8192)
    for step in range(3):
        ids = np.append(np.arange(100), 1000 + 2000 * step + np.arange(2000))
        order = rng.permutation(len(ids))
        admitted = first.admit(ids, np.ones_like(ids))
        np.testing.assert_array_equal(second.admit(ids[order], np.ones_like(ids)), admitted[order])
        assert ids[admitted].tolist() == (list(range(100)) if step == 2 else [])
    flood = np.arange(10**6, 10**6 + 200_000)
    assert not first.admit(flood, np.ones_like(flood)).any()
    assert len(first.save()) == 8 * 8192
    assert not first.admit(ids[100:], np.full(2000, 2)).any()


def test_expired_rows_leave_the_disk_the_index_and_resident_state(tmp_path):
    layout, sizes = RowLayout(4, 1, offloaded=False), []
    store = Store(Disk(tmp_path), "test", layout, tables=1, min_segment_bytes=4096)
    for step in range(1, 101):
        records = layout.blank(0, np.arange(100) + 100 * step)
        records["step"], records["state"], store.expired_through = step, step, max(step - 10, -2)
        store.write(records)
        sizes.append(sum(path.stat().st_size for path in tmp_path.iterdir()))
    assert 1000 <= len(store) < 1300
    assert max(sizes[50:]) <= 1.1 * max(sizes[:20])
    assert len(store._resident._state) < 2000
    alive = layout.blank(0, np.arange(9100, 10100))
    assert store.read(alive).all()
    np.testing.assert_array_equal(alive["state"][:, 0], alive["id"] // 100)
