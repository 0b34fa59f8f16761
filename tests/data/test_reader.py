import collections
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from app.config import build_config
from app.data.order import MicroBatchLayout, windows
from app.data.reader import Reader
from app.data.reading.files import GroupReader
from app.data.reading.groups import RowGroup
from app.distributed.process_group import ProcessGroup
from app.errors import InputError
from app.training.job import prepare_job
from tests.support.clicks import write
from tests.support.ranks import on_threads


def job_for(data, *overrides):
    tree = {
        "run": {"dir": "/no/such/run"},
        "data": {"train": str(data), "label": "y", "dense": ["n"]},
        "tables": {"t": {"dim": 2, "features": ["ids"]}},
        "model": {"name": "tests.support.models:Recorder"},
    }
    return prepare_job(build_config(tree, overrides))


def numbered(path, start, stop, row_group_size=None):
    """Sample `n` has the label `n % 2`, and `n % 3` copies of the id `n`."""
    numbers = range(start, stop)
    ids = pa.array([[n] * (n % 3) for n in numbers], pa.list_(pa.int64()))
    return write(path, row_group_size, n=numbers, y=[n % 2 for n in numbers], ids=ids)


def read_shares(job):
    def work(world):
        return list(Reader(job.config, job.train, ProcessGroup(world, "test"), training=True))

    return on_threads(job.config.cluster.max_workers, work)


def read_steps(job):
    """Each step's sample numbers in step order, after checking that every sample arrived whole."""
    steps = []
    for shares in zip(*read_shares(job), strict=True):
        ranks = shares[0].layout.rank_of_samples()
        step = np.empty(len(ranks), int)
        for rank, share in enumerate(shares):
            step[ranks == rank] = numbers = share.batch.dense[:, 0].astype(int)
            np.testing.assert_array_equal(share.batch.labels[:, 0], numbers % 2)
            np.testing.assert_array_equal(share.batch.ids.lengths[:, 0], numbers % 3)
            np.testing.assert_array_equal(share.batch.ids.values, np.repeat(numbers, numbers % 3))
        steps.append(step.tolist())
    return steps


@settings(max_examples=25)
@given(*(st.integers(1, most) for most in (120, 50, 40, 60, 5, 4)), st.booleans())
def test_each_epoch_has_every_sample_once_in_an_order_that_ignores_the_workers(
    rows, group, batch, window, streams, workers, shuffle
):
    with tempfile.TemporaryDirectory() as folder:
        path = numbered(Path(folder, "data.parquet"), 0, rows, group)
        options = [f"train={{batch_size: {batch}, epochs: 2}}", f"data.shuffle={shuffle}"]
        options += [f"data.window={window}", f"data.shuffle_streams={streams}"]
        alone = read_steps(job_for(path, *options))
        assert alone == read_steps(job_for(path, *options, f"cluster.workers={workers}", "train.accumulation_steps=2"))
    assert list(map(len, alone)) == [min(batch, rows - start) for start in range(0, rows, batch)] * 2
    for epoch in np.concatenate(alone).reshape(2, rows).tolist():
        assert (sorted(epoch) if shuffle else epoch) == list(range(rows))


def test_the_shuffle_mixes_across_and_within_row_groups_and_follows_the_seed_and_epoch(tmp_path):
    path = numbered(tmp_path / "data.parquet", 0, 4000, 100)
    options = "train={batch_size: 200, epochs: 2}", "data.window=800", "data.shuffle_streams=8"
    steps = read_steps(job_for(path, *options))
    groups = np.array(steps[0]) // 100
    assert len(set(groups)) == 8
    assert set(groups) != set(range(8))
    one_group = np.array(steps[0])[groups == groups[0]].tolist()
    assert one_group != sorted(one_group)
    assert steps[:20] != steps[20:]
    assert steps == read_steps(job_for(path, *options)) != read_steps(job_for(path, *options, "run.seed=1"))


def test_each_row_group_is_decoded_once_by_one_worker(tmp_path, monkeypatch):
    options = "cluster.workers=3", "train.batch_size=64", "data.window=200", "data.shuffle_streams=4"
    job = job_for(numbered(tmp_path / "data.parquet", 0, 1200, 100), *options)
    opened, real = [], GroupReader.pieces
    monkeypatch.setattr(
        GroupReader, "pieces", lambda self, *group: opened.append((self, group[0])) or real(self, *group)
    )
    read_steps(job)
    assert sorted(group.number for _, group in opened) == list(range(12))
    assert list(collections.Counter(reader for reader, _ in opened).values()) == [4, 4, 4]


def test_a_window_is_bounded_however_large_the_row_groups():
    groups = [RowGroup("a", 0, 0, 1_000_000), RowGroup("a", 1, 1_000_000, 7)]
    sizes = [window.samples for window in windows(groups, 50_000, 16, shuffle_seed=1)]
    assert (max(sizes), sum(sizes)) == (50_000, 1_000_007)


def test_micro_batches_are_dealt_in_turn_and_fewer_ranks_take_more():
    assert MicroBatchLayout.of(11, 6, 3).sizes.tolist() == [[2, 2, 2], [2, 2, 1]]
    assert MicroBatchLayout.of(11, 3, 2).sizes.tolist() == [[4, 4], [3, 0]]


def test_files_that_differ_in_nullability_width_and_column_order_read_as_one(tmp_path):
    numbered(tmp_path / "a.parquet", 0, 3)
    schema = pa.schema(
        [pa.field("ids", pa.uint8(), False), ("extra", pa.string()), ("y", pa.bool_()), ("n", pa.float64())]
    )
    pq.write_table(pa.table([[4], ["x"], [False], [4.0]], schema=schema), tmp_path / "b.parquet")
    pq.write_table(schema.empty_table(), tmp_path / "c.parquet")
    (tmp_path / "_SUCCESS").touch()
    (tmp_path / ".a.parquet.crc").write_text("not Parquet")
    for location in (tmp_path, tmp_path / "*", tmp_path / "**" / "*.parquet"):
        assert read_steps(job_for(location, "data.shuffle=false")) == [[0, 1, 2, 4]]


def test_dense_nulls_are_zero_and_log1p_keeps_the_sign(tmp_path):
    path = write(tmp_path / "a.parquet", n=[None, np.e - 1, 1 - np.e], y=[0] * 3, ids=[1] * 3)
    ((share,),) = read_shares(job_for(path, "data.shuffle=false", "data.transforms.n=log1p"))
    assert share.batch.dense[:, 0] == pytest.approx([0, 1, -1])


@pytest.mark.parametrize(
    ("column", "value", "message"),
    [
        ("ids", 10, r"the id 10 is not in 0\.\.9\. Raise the table's `rows`"),
        ("y", None, "the label is null"),
        ("y", 5, "the label is 5"),
        ("n", float("inf"), "inf is not a finite"),
    ],
)
def test_a_bad_value_deep_in_a_file_names_the_file_row_and_column(tmp_path, monkeypatch, column, value, message):
    columns = {"n": [0.0] * 12_000, "y": [0] * 12_000, "ids": [1] * 12_000}
    columns[column][11_003] = value
    monkeypatch.setattr("app.training.job.take_profile", lambda *_: None)  # Its sample would find it at once.
    job = job_for(write(tmp_path / "a.parquet", 6000, **columns), "tables.t.rows=10", "data.window=700")
    with pytest.raises(InputError, match=f"a.parquet, row 11003, column '{column}': {message}"):
        read_shares(job)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        (
            "tables.t.features=[idz]",
            "tables.t.features: .*a.parquet has no column 'idz'. Did you mean 'ids'.*: n, y, ids, nested",
        ),
        ("tables.t.features=[nested]", "column 'nested' of .*a.parquet has type list<.*list<"),
        ("data.dense=[ids]", "a.parquet, row 0, column 'ids': 'a' is not a number"),
        ("data.eval=/no/such/file", "data.eval: there are no files at /no/such/file"),
    ],
)
def test_data_that_does_not_fit_the_config_is_refused_up_front(tmp_path, override, message):
    with pytest.raises(InputError, match=message):
        job_for(write(tmp_path / "a.parquet", n=[0], y=[0], ids=["a"], nested=[[[1]]]), override)


def test_a_truncated_file_is_named(tmp_path):
    numbered(tmp_path / "a.parquet", 0, 10)
    (tmp_path / "b.parquet").write_bytes((tmp_path / "a.parquet").read_bytes()[:-20])
    with pytest.raises(InputError, match=r"Cannot read .*b\.parquet as Parquet"):
        job_for(tmp_path)


def test_a_file_replaced_during_the_run_is_named(tmp_path):
    job = job_for(numbered(tmp_path / "a.parquet", 0, 10))
    numbered(tmp_path / "a.parquet", 0, 8)
    with pytest.raises(InputError, match=r"a\.parquet changed after the run began"):
        read_shares(job)
