"""A user's loop with `storage.index: device`."""

import numpy as np
import pytest
import torch

from tests.library.checks import assert_close, first, rows, train, x
from tests.support.clicks import write


@pytest.mark.parametrize("prefetch", [False, True])
def test_steps_of_several_passes_of_which_some_are_dropped_train_the_host_s_rows(make, prefetch):
    rng = np.random.default_rng(0)
    steps, results = [[x(*rng.zipf(1.3, 4) % 40) for _ in range(3)] for _ in range(25)], []
    for index in ("host", "device"):
        tables = make(storage={"index": index, "cache_size": 20 * 8}, dtype="bfloat16")
        for number, passes in enumerate(tables.prefetch(steps, features=list) if prefetch else steps):
            losses = [tables(features)["x"].square().sum() / 16 for features in passes]
            sum(losses[: 1 + number % 3]).backward()
            tables.zero_grad() if number % 5 == 4 else tables.step()
        results.append((rows(tables, *range(40)), tables.stats()["item"]["rows"]))
    torch.testing.assert_close(*results, rtol=0, atol=0)


def test_a_snapshot_keeps_its_step_while_rows_that_the_host_never_sees_are_trained_and_evicted(make):
    tables = make(storage={"index": "device", "cache_size": 10 * 16})
    for ids in [(1, 2, 3)] * 4 + [(2, 3)]:
        train(tables, *ids)
    (snapshot,) = tables._loop.tables.shard.snapshot(since=4)
    train(tables, 1, 2)
    train(tables, *range(10, 20))
    records = np.sort(np.concatenate(list(snapshot.records())), order="id")
    snapshot.close()
    assert (records["id"].tolist(), records["step"].tolist()) == ([2, 3], [5, 5])
    assert_close(torch.tensor(records["weights"].copy()), first(2, 3) - 5)


def test_a_frozen_table_is_found_by_the_device(make, tmp_path):
    path = write(tmp_path / "rows.parquet", id=[1, 2], embedding=[[1.0] * 4, [2.0] * 4])
    tables = make(storage={"index": "device", "cache_size": 4 * 16}, init_from=path, frozen=True)
    for ids in [(1, 2, 3)] * 3 + [(4, 5, 6, 7), (2, 1)]:
        assert tables(x(*ids))["x"].tolist() == [[i * (i < 3)] * 4 for i in ids]
        tables.step()
    assert tables.stats()["item"]["cache_hits"] == 6
