"""Columns as other tools write them."""

import cProfile
import json
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pytest

from app.api.frames import write_frame
from app.errors import InputError
from tests.support.formats import FORMATS, bags_of, read, save
from tests.support.plain import id_of

VECTOR = pa.struct(
    {"type": pa.int8(), "size": pa.int32(), "indices": pa.list_(pa.int32()), "values": pa.list_(pa.float64())}
)
VECTORS = [
    {"type": 0, "size": 3, "indices": [2], "values": [1.0]},
    {"type": 1, "values": [4.0, 5.5, 6.0]},
    None,
    {"type": 0, "size": 3, "indices": [], "values": []},
    {"type": 0, "size": 3, "indices": [0, 1], "values": [1.0, -2.0]},
]
MAPS = [{"a": 0.5, "7": 2.0}, None, {}, {"b, c": 1.0}]


def rows(**columns):
    count = len(next(iter(columns.values())))
    return pa.table({"y": [1] * count, "id": range(count)} | columns)


def json_lines(tmp_path, name, cells):
    (path := tmp_path / "a.jsonl").write_text("".join(json.dumps({"y": 1, "id": 1, name: x}) + "\n" for x in cells))
    return path


@pytest.mark.parametrize("name", ["v", "v.values"])
@pytest.mark.parametrize("kind", ["parquet", "orc", "feather", "jsonl"])
def test_a_spark_vector_dense_or_sparse_is_all_of_its_numbers(tmp_path, kind, name):
    path = save(rows(v=pa.array(VECTORS, VECTOR)), tmp_path, kind)
    assert read(path, {"dense": [name]}).dense.tolist() == [[0, 0, 1], [4, 5.5, 6], [0, 0, 0], [0, 0, 0], [1, -2, 0]]


def read_as(kind, tmp_path, cells, name):
    """The dense column `name`, where `v` has these objects, in a file or in a pandas frame."""
    if kind == "pandas":
        path = Path(write_frame(pd.DataFrame({"y": 1, "id": 1, "v": cells}), str(tmp_path), "data"))
    else:
        path = json_lines(tmp_path, "v", cells) if kind == "jsonl" else save(rows(v=cells), tmp_path, kind)
    return read(path, {"dense": [name]}).dense.tolist()


@pytest.mark.parametrize("name", ["v", "v.values"])
@pytest.mark.parametrize("kind", ["parquet", "orc", "jsonl", "pandas"])
def test_dense_spark_vectors_need_no_size_or_indices(tmp_path, kind, name):
    cells = [{"type": 1, "values": [1.0, 2.0]}, None, {"type": 1, "values": [3.0, 4.0]}]
    assert read_as(kind, tmp_path, cells, name) == [[1, 2], [0, 0], [3, 4]]


@pytest.mark.parametrize("others", [{"type": "rgb"}, {"type": 7}, {"type": "rgb", "size": 9}])
@pytest.mark.parametrize("kind", ["parquet", "jsonl", "pandas"])
def test_an_object_with_a_type_and_values_of_its_own_is_no_spark_vector(tmp_path, kind, others):
    assert read_as(kind, tmp_path, [others | {"values": [1.0, 2.0]}], "v.values") == [[1, 2]]


@pytest.mark.parametrize("kind", FORMATS)
def test_a_sparse_vector_s_indices_and_values_serve_as_ids_and_weights(tmp_path, kind):
    table = rows(v=pa.array([VECTORS[0], VECTORS[4]], VECTOR))
    has_no_structs = kind.startswith(("csv", "tsv", "txt"))
    path = save(table.flatten() if has_no_structs else table, tmp_path, kind)
    batch = read(path, None, {"t": {"dim": 2, "features": ["v.indices"], "weights": {"v.indices": "v.values"}}})
    assert (bags_of(batch), batch.ids.weights.tolist()) == ([[2], [0, 1]], [1, 1, -2])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"indices": [3]}, "not a whole Spark vector"),
        ({"indices": []}, "not a whole"),
        ({"size": 2**30}, "the most is"),
    ],
)
@pytest.mark.parametrize(("kind", "place"), [("parquet", "row 1"), ("jsonl", "line 2")])
def test_a_broken_vector_is_refused_with_its_place(tmp_path, kind, place, change, message):
    path = save(rows(v=pa.array([VECTORS[0], VECTORS[0] | change], VECTOR)), tmp_path, kind)
    with pytest.raises(InputError, match=f"{place}, column 'v': .*{message}"):
        read(path, {"dense": ["v"]})


@pytest.mark.parametrize("weights", [{}, {"tags": "tags"}])
@pytest.mark.parametrize("kind", ["parquet", "orc", "feather", "csv", "jsonl"])
def test_a_map_is_ids_with_weights(tmp_path, kind, weights):
    table = rows(tags=pa.array(MAPS, pa.map_(pa.string(), pa.float32())))
    path = json_lines(tmp_path, "tags", MAPS) if kind == "jsonl" else save(table, tmp_path, kind)
    batch = read(path, None, {"t": {"dim": 2, "features": ["tags"], "weights": weights}})
    assert bags_of(batch) == [[id_of("a"), 7], [], [], [id_of("b, c")]]
    assert batch.ids.weights.tolist() == [0.5, 2, 1]


def test_text_in_braces_that_is_no_map_stays_one_id(tmp_path):
    words = ["{1234-5678}", '{"os": "linux"}', "[(x)]"]
    assert bags_of(read(save(rows(id=words), tmp_path, "parquet"))) == [[id_of(word)] for word in words]


@pytest.mark.parametrize("kind", ["parquet", "csv", "jsonl"])
def test_a_label_in_a_list_of_one_is_that_number(tmp_path, kind):
    assert read(save(rows(y=[[1.0], [0.0]]), tmp_path, kind)).labels.tolist() == [[1], [0]]


@pytest.mark.parametrize("kind", ["parquet", "csv", "jsonl"])
def test_a_label_of_two_words_takes_its_positive_from_the_config_and_refuses_a_third(tmp_path, kind):
    words = ["under 50", "over 50", " Over 50", "UNDER 50"]
    data = {"positive_label": "over 50", "list_separator": " "}
    assert read(save(rows(y=words), tmp_path, kind), data).labels[:, 0].tolist() == [0, 1, 1, 0]
    with pytest.raises(InputError, match=r"'under 50' is not a number.*set data.positive_label"):
        read(save(rows(y=words), tmp_path, kind))
    with pytest.raises(InputError, match=r"the label is 'ovre 50', which is neither 'over 50' .* nor 'under 50'"):
        read(save(rows(y=[*words, "ovre 50"]), tmp_path, kind), data)


@pytest.mark.parametrize("kind", ["parquet", "csv", "jsonl"])
def test_a_separator_may_hold_for_some_columns_only(tmp_path, kind):
    path, tables = (
        save(rows(seen=["1 2"], job=["Never worked"]), tmp_path, kind),
        {"dim": 2, "features": ["seen", "job"]},
    )
    batch = read(path, {"list_separator": {"seen": " "}}, {"t": tables})
    assert (bags_of(batch), bags_of(batch, 1)) == ([[1, 2]], [[id_of("Never worked")]])
    with pytest.raises(InputError, match=r"data.list_separator names 'sean'.*Did you mean 'seen'"):
        read(path, {"list_separator": {"sean": " "}}, {"t": tables})


def test_the_work_on_json_lines_does_not_grow_with_keys_times_rows(tmp_path):
    def calls(count):
        (path := tmp_path / f"{count}.jsonl").write_text(
            "".join(f'{{"y":1,"id":{i},"k{i}":1}}\n' for i in range(count))
        )
        with cProfile.Profile() as profile:
            assert len(read(path)) == count
        return sum(entry.callcount for entry in profile.getstats())

    calls(10)  # Compiles the kernels.
    assert calls(4000) < 5 * calls(1000)
