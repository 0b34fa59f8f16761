"""Columns that only some of the files have."""

import numpy as np
import pyarrow as pa
import pytest

from app.data.columns import Column
from app.data.dataset import open_to_score
from app.data.reading.selection import BadRows
from app.errors import InputError
from tests.support.formats import bags_of, dataset_of, read, samples_in, save

EARLY = pa.table({"y": [1, 0], "id": [1, 2]})
LATE = pa.table({"y": [1], "id": [3], "tags": [[7, 8]], "dwell": [[0.5, 2]], "price": [1.5], "look": [[3.0, 4.0]]})
TABLES = {
    "t": {"dim": 2, "features": ["id", "tags"], "weights": {"tags": "dwell"}},
    "p": {"dim": 2, "features": ["price"], "buckets": [1]},
}
KINDS = ["parquet", "orc", "feather", "csv", "jsonl"]


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "data").mkdir()
    return tmp_path / "data"


@pytest.mark.parametrize(("early", "late"), [*zip(KINDS, KINDS, strict=True), ("csv", "jsonl"), ("jsonl", "parquet")])
def test_a_column_that_only_later_files_have_is_null_in_the_earlier_with_one_warning(folder, caplog, early, late):
    first, _, _ = save(EARLY, folder, early, "1"), save(EARLY, folder, early, "2"), save(LATE, folder, late, "3")
    for _ in ("converted", "from the copies"):
        caplog.clear()
        batch = read(folder, {"dense": ["price", "look"]}, TABLES)
        assert (bags_of(batch, 1), bags_of(batch, 2)) == ([[]] * 4 + [[7, 8]], [[]] * 4 + [[1]])
        assert batch.dense.tolist() == [[0, 0, 0]] * 4 + [[1.5, 3, 4]]
        assert batch.ids.weights.tolist() == [1] * 5 + [0.5, 2, 1]
        (warning,) = (record.message for record in caplog.records if record.levelname == "WARNING")
        assert all(word in warning for word in ("'tags'", "'dwell'", "'price'", "'look'", "2 of 3", str(first)))


@pytest.mark.parametrize("kind", KINDS)
def test_a_column_that_no_file_has_and_a_missing_label_are_refused(folder, kind):
    save(EARLY, folder, kind, "1"), save(LATE, folder, kind, "2")
    with pytest.raises(InputError, match=rf"data.dense: .*1\.{kind} has no column 'idd'. Did you mean 'id'"):
        read(folder, {"dense": ["idd"]})
    assert kind == "jsonl" or not list(folder.parent.glob("_run/*/*")), "nothing is converted first"
    save(LATE.drop_columns("y"), folder, kind, "3")
    with pytest.raises(InputError, match=rf"3\.{kind}.*(has no column 'y'|the label is null)"):
        read(folder)


def test_a_missing_sample_weight_is_refused(folder):
    save(EARLY, folder, "parquet", "1"), save(LATE, folder, "parquet", "2")
    with pytest.raises(InputError, match=r"1\.parquet has no column 'price'"):
        read(folder, {"sample_weight": "price"})


@pytest.mark.parametrize("kind", KINDS)
def test_a_stray_file_is_not_scored_as_rows_of_nulls(folder, kind):
    config = dataset_of(save(LATE, folder, kind, "2"), tables={"t": {"dim": 2, "features": ["tags"]}}).config
    save(EARLY, folder, kind, "1")
    arguments = (
        config,
        "DATA",
        [str(folder)],
        "score",
        f"{folder}/_copies",
        BadRows(0),
        [Column("look", "--keep", "raw")],
    )
    assert [group.rows for group in open_to_score(*arguments)[0]] == [2, 1]
    save(pa.table({"note": ["a"], "author": ["b"]}), folder, kind, "notes")
    with pytest.raises(InputError, match=rf"notes\.{kind} has no column 'tags'"):
        open_to_score(*arguments)


def test_a_column_that_only_the_last_few_rows_have_is_fitted_on_those(folder, monkeypatch):
    monkeypatch.setattr("app.data.fitting.transforms.SAMPLE_ROWS", 64)
    monkeypatch.setattr("app.data.fitting.shapes._ROWS", 64)
    save(pa.table({"y": [1] * 1000, "id": range(1000)}), folder, "parquet", "1")
    save(pa.table({"y": [0, 1], "id": [1, 2], "look": [[1, 10], [3, 30]], "price": [5, 9]}), folder, "parquet", "2")
    tables = {"p": {"dim": 2, "features": ["price"], "buckets": 2}}
    batch = samples_in(dataset_of(folder, {"dense": ["look"], "transforms": {"look": "standardise"}}, tables))
    np.testing.assert_allclose(batch.dense[-3:], [[0, 0], [-1, -1], [1, 1]])
    assert bags_of(batch)[-3:] == [[], [0], [1]]


def test_a_map_that_only_one_of_many_files_has_keeps_its_weights(folder):
    tags = pa.array([[("a", 0.25)]], pa.map_(pa.string(), pa.float32()))
    for number in range(30):
        save(pa.table({"y": [1], "id": [1], "tags": tags}) if number == 1 else EARLY, folder, "parquet", f"{number:02}")
    assert read(folder, tables={"t": {"dim": 2, "features": ["tags"]}}).ids.weights.tolist() == [0.25]
