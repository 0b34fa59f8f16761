"""The same rows mean the same in every format, however they were saved."""

import csv
import gzip
import io
import itertools
import json
import os
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.dataset as ds
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from app.data.formats import streams
from app.data.reading.conversion import remove_copies
from app.errors import InputError
from tests.support.clicks import click_config, write_clicks
from tests.support.formats import FORMATS, as_csv, bags_of, dataset_of, read, save
from tests.support.plain import PlainModel, id_of
from tests.support.ranks import assert_same_bits, train

TEXT = 'y,price,id,city\n1,1.5,7,Zürich\n0,,,"Rome, Italy"\n1,-20,9007199254740993,NA\n'
CONFIG = {"dense": ["price"]}, {"t": {"dim": 2, "features": ["id", "city"]}}


def text_file(folder, content, name="a.csv"):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder / name


@pytest.fixture(scope="module")
def clicks(tmp_path_factory):
    path = write_clicks(tmp_path_factory.mktemp("clicks") / "a.parquet", samples=200)
    pq.write_table(table := pq.read_table(path), path)
    keys = list(PlainModel(click_config(path)).train().rows)
    return table, keys, train(click_config(path), "data.shuffle=true", "data.window=64", keys=keys)


@pytest.mark.parametrize("kind", list(FORMATS)[1:])
def test_the_same_rows_in_every_format_give_the_same_model(clicks, tmp_path, kind):
    table, keys, from_parquet = clicks
    path = save(table, tmp_path, kind).rename(tmp_path / "part-00000")  # The name tells nothing.
    assert_same_bits(train(click_config(path), "data.shuffle=true", "data.window=64", keys=keys), from_parquet)


def test_text_is_read_by_several_workers_and_resumed_exactly(clicks, tmp_path):
    table, keys, _ = clicks
    pq.write_table(table, tmp_path / "a.parquet", row_group_size=30)
    options = "data.shuffle=true", "data.window=64", "data.row_group_rows=30", "cluster.workers=2"
    whole = train(click_config(tmp_path / "a.parquet"), *options, keys=keys)
    tree, run = click_config(save(table, tmp_path, "csv.gz")), f"run.dir={tmp_path}/run"
    train(tree, *options, run, "train.max_steps=3")
    remove_copies(str(tmp_path / "run/_converted"), but=[])
    assert not list((tmp_path / "run/_converted").iterdir())
    assert_same_bits(train(tree, *options, run, keys=keys), whole)


@pytest.mark.parametrize(
    "content",
    [
        TEXT,
        TEXT.rstrip(),
        "\ufeff" + TEXT.replace("\n", "\r\n"),
        TEXT.replace("\n", "\r"),
        TEXT.encode("utf-16"),
        TEXT.encode("utf-16-le"),
        TEXT.encode("cp1252"),
        "\n" + TEXT.replace("\n", "\n\n  \n") + ",,,\n",
        "Clicks by id and city,,,\nExported today\n\n" + TEXT,
        TEXT.replace("y,price,id,city", " Y , PRICE,Id ,City"),
        TEXT.replace("0,,,", "no,NA,null,").replace("\n1,", "\nYes,"),
        TEXT.replace("0,,,", "-1, NaN ,NA,").replace(",7,", ",7.0,"),
        'sep=;\ny;price;id;city\nTRUE;1,5;7,0;Zürich\nFALSE;;;Rome, Italy\nTRUE;-20;9007199254740993;"NA"\n',
        "y|price|id|city\n1|15e-1|7|Zürich\n0|\\N||Rome, Italy\n1|-20.0|9007199254740993|NA\n",
    ],
)
def test_text_as_people_save_it_reads_as_the_clean_file(tmp_path, content):
    batch = read(text_file(tmp_path, content), *CONFIG)
    assert (batch.labels[:, 0].tolist(), batch.dense[:, 0].tolist()) == ([1, 0, 1], [1.5, 0, -20])
    assert bags_of(batch) == [[7], [], [2**53 + 1]]
    assert bags_of(batch, 1) == [[id_of(city)] for city in ("Zürich", "Rome, Italy", "NA")]


def test_headerless_text_takes_its_names_from_the_config_and_a_header_that_matches_is_skipped(tmp_path):
    text_file(tmp_path, "1\t5\n0\t6\n", "day_0")
    text_file(tmp_path, "y\tid\n1\t7\n", "day_1")
    assert bags_of(read(tmp_path / "day_*", {"columns": ["y", "id"]})) == [[5], [6], [7]]
    with pytest.raises(InputError, match=r"has no column 'y'.*name its columns in data.columns"):
        read(tmp_path / "day_0")
    with pytest.raises(InputError, match=r"data.columns has 3 names, but the lines of .*day_0 have 2 cells"):
        read(tmp_path / "day_0", {"columns": ["y", "id", "more"]})


@pytest.mark.parametrize("kind", ["csv", "jsonl"])
def test_a_column_that_looks_numeric_for_many_chunks_may_turn_to_words(tmp_path, monkeypatch, kind):
    monkeypatch.setattr(streams, "CHUNK_CHARACTERS", 1000)
    ids = [*range(3000), "NA", "007", 2**64 - 1, "apple"]
    lines = ["y,id", *(f"1,{x}" for x in ids)] if kind == "csv" else [json.dumps({"y": 1, "id": x}) for x in ids]
    assert bags_of(read(text_file(tmp_path, "\n".join(lines)))) == [[id_of(x)] for x in ids]


@settings(max_examples=30)
@given(
    st.lists(st.text('ab,"\n é', min_size=1, max_size=6).map(lambda x: f"<{x}>"), min_size=1, max_size=12),
    st.integers(1, 30),
)
def test_quoted_cells_survive_any_cut_into_chunks(cells, chunk):
    csv.writer(text := io.StringIO(), lineterminator="\n").writerows([("y", "id"), *((1, cell) for cell in cells)])
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        patch.setattr(streams, "CHUNK_CHARACTERS", chunk)
        assert bags_of(read(text_file(Path(folder), text.getvalue()))) == [[id_of(cell)] for cell in cells]


@pytest.mark.parametrize("kind", ["parquet", "csv", "orc"])
def test_a_spark_folder_s_partitions_are_features(tmp_path, kind):
    table = pa.table({"y": [1, 0, 1], "id": [1, 2, 3], "day": [5, 5, 6], "Site Name": ["a/b=c", None, "x"]})
    ds.write_dataset(
        table, tmp_path / "out", format="parquet", partitioning=["day", "Site Name"], partitioning_flavor="hive"
    )
    for path in list((tmp_path / "out").rglob("*.parquet")):
        save(pq.ParquetFile(path).read(), path.parent, kind, "part-1")
        path.write_bytes(b"")
        for marker in ("_SUCCESS", ".part-1.crc", "part-1.crc"):
            (path.parent / marker).write_bytes(b"crc\0")
    batch = read(tmp_path / "out", {"dense": ["day"]}, {"t": {"dim": 2, "features": ["id", "site_name"]}})
    rows = sorted(zip(bags_of(batch), batch.dense[:, 0], bags_of(batch, 1), strict=True))
    assert rows == [([1], 5, [id_of("a/b=c")]), ([2], 5, []), ([3], 6, [id_of("x")])]


@pytest.mark.parametrize("kind", ["parquet", "feather", "orc", "jsonl"])
def test_struct_fields_go_by_dotted_name(tmp_path, kind):
    user = [{"id": 5, "geo": {"x": 0.5}}, None, {"id": None, "geo": None}]
    table = pa.table(
        {"y": [1, 0, 1], "user": user, "cart": [[{"sku": 1}, None, {"sku": 2}], None, []], "a.b": [7, 8, 9]}
    )
    tables = {"t": {"dim": 2, "features": ["user.id", "cart.sku", "a.b"]}}
    batch = read(save(table, tmp_path, kind), {"dense": ["user.geo.x"]}, tables)
    assert [bags_of(batch, i) for i in range(3)] == [[[5], [], []], [[1, 2], [], []], [[7], [8], [9]]]
    assert batch.dense[:, 0].tolist() == [0.5, 0, 0]


def test_json_rows_that_spell_a_key_in_two_ways_keep_a_false(tmp_path):
    path = text_file(tmp_path, '{"Clicked":false,"id":1}\n{"CLICKED":true,"id":2}\n')
    assert read(path, {"label": "clicked"}).labels[:, 0].tolist() == [0, 1]


def test_a_copy_is_used_again_until_its_file_changes_or_it_is_damaged(tmp_path):
    def part():
        (copy,) = dataset_of(path).copies
        return Path(copy.folder, copy.parts[0].name)

    path = text_file(tmp_path, "y,id\n1,5\n")
    first = part()
    assert part() == first
    first.write_bytes(first.read_bytes()[:-1])
    assert part() != first
    os.utime(text_file(tmp_path, "y,id\n1,6\n"), (1, 1))
    assert bags_of(read(path)) == [[6]]
    remove_copies(str(tmp_path / "_run/_converted"), but=dataset_of(path).copies)
    assert list((tmp_path / "_run").rglob("*.parquet")) == [part()]


def test_the_files_of_other_parquet_writers_read_as_their_readme_says(shared_data, tmp_path):
    def bags(name, column):
        (tmp_path / "y=1").mkdir(exist_ok=True)  # They have no label.
        path = text_file(tmp_path / "y=1", (shared_data / f"parquet/{name}.parquet").read_bytes(), name)
        return bags_of(read(path, None, {"t": {"dim": 2, "features": [column]}}))

    assert bags("list_columns", "int64_list") == [[1, 2, 3], [1], [4]]
    assert list(map(len, bags("list_columns", "utf8_list"))) == [3, 0, 3]
    assert bags("null_list", "emptylist") == [[]]
    lists = [[0, 1, 2, 3], [], [4], [5, 6, 7, 8]]
    assert bags("repeated_primitive_no_list", "Int32_list") == lists
    assert bags("repeated_primitive_no_list", "group_of_lists.Int32_list_in_group") == lists
    expected = pq.read_table(shared_data / "parquet/int32_with_null_pages.parquet")["int32_field"].to_pylist()
    assert bags("int32_with_null_pages", "int32_field") == [[] if x is None else [x] for x in expected]
    with pytest.raises(InputError, match=r"column 'a' of .* has type list<.*list<"):
        bags("old_list_structure", "a")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("y,price,id,city\n1,1,1,a\n\n1,1,1\n", r"a\.csv, line 4: it has 3 cells, not 4: '1,1,1'"),
        ('y,price,id,city\n1,1,1,a\n1,1,1,"a\n1,1,1,b\n', "line 3: a quote opens near here and never closes"),
        ("y,price,id,city\n1,1,1,a\n,1,1,a\n", "line 3, column 'y': the label is null"),
        ("y,price,id,city\n1,inf,1,a\n", "line 2, column 'price': inf is not a finite"),
        ('y,price,id,city\n1,"1,234",1,a\n', "line 2, column 'price': '1,234' is not a number.*data.decimal"),
        ("y;price;id;city\n1;1,5;1;a\n1;1.234;1;a\n", "line 3, column 'price': '1.234' has a point.*ambiguous"),
        ("y;price;id;city\n1;999;1;a\n1;1.234;1;a\n", "line 3, column 'price': .* may mark decimals or thousands"),
        ("y,price,id,city\n1,1,1.23457E+15,a\n", "line 2, column 'id': the id '1.23457E.15' may have lost digits"),
        ("y,price,id,city\n1,1,[1 2 ... 9],a\n", "line 2, column 'id': the list was cut short"),
        ("y,price,id,city\n0,1,1,a\n0,1,1,a\n-1,1,1,a\n", "line 4, column 'y': the label is -1. Make it 0 or 1"),
        ("y,price,id,city,City \n1,1,1,a,b\n".replace("city", "CITY"), "several columns named 'city'"),
        ('{"y":1,"price":1,"id":1,"city":"a"}\n{"y":1,"pri', "line 2: .* is not a JSON object"),
        ('{"y":1,"price":1,"id":[[1]],"city":"a"}\n', r"line 1, column 'id': it is \[\["),
        ('{"y":1,"price":1,"id":1,"town":"a"}\n', "has no column 'city'.*Its columns are: y, price, id, town"),
        ('Title\n\ny,price,id,city\n1,1,1,"a\n\nb"\n\n,,,\n1,x,1,a\n', "line 9, column 'price': 'x' is not a number"),
        ('y,price,id,city\r\n1,1,1,"a\r\nb"\r\n1,1\r\n', "line 4: it has 2 cells"),
        ('\n{"y":1,"price":1,"id":1,"city":"a"}\n\n{"y":1,"price":"x"}', "line 4, column 'price'"),
        ('[{"y":1}]', "is one JSON array"),
        ("y,price,id,city\n", "data.train has no rows"),
        (b"PK\x03\x04", "zip archive or a workbook"),
        (bytes(range(256)), "is not Parquet, Arrow IPC"),
        (gzip.compress(TEXT.encode() * 50, mtime=0)[:-30], r"Cannot read .*a\.csv as text"),
    ],
)
def test_bad_text_is_named_with_its_cause(tmp_path, content, message):
    with pytest.raises(InputError, match=message):
        read(text_file(tmp_path, content), *CONFIG)


@pytest.mark.parametrize("kind", [kind for kind in FORMATS if kind != "csv"])
def test_a_truncated_file_of_any_format_is_named(tmp_path, kind):
    path = save(pa.table({"y": [1] * 500, "id": np.arange(500)}), tmp_path, kind)
    path.write_bytes(path.read_bytes()[:-45])
    with pytest.raises(InputError, match=path.name):
        read(path)


def test_a_line_past_the_limit_is_refused(tmp_path):
    with pytest.raises(InputError, match="has a line of over 16MiB"):
        read(text_file(tmp_path, "y,id\n1," + "x" * (2**24 + 1)))


def test_lists_as_pandas_writes_them_from_parquet(tmp_path):
    ids, words = [list(range(10**6, 10**6 + 40)), [], [3]], [["it's", 'a "b"'], ["é\\"], []]
    table = pa.table({"y": [1, 0, 1], "id": ids, "words": words, "v": [[1.0, 2.5], [1e-9, 3.0], None]})
    for content in (table.to_pandas().to_csv(), as_csv(table, json.dumps)):
        batch = read(text_file(tmp_path, content), {"dense": ["v"]}, {"t": {"dim": 2, "features": ["id", "words"]}})
        assert (bags_of(batch), bags_of(batch, 1)) == (ids, [list(map(id_of, row)) for row in words])
        assert list(itertools.chain(*batch.dense)) == pytest.approx([1, 2.5, 1e-9, 3, 0, 0])
