"""One value is one id, however a file or a request spells it."""

import datetime
import uuid
from decimal import Decimal

import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from app.data.decoding.spelling import respell_ids
from app.errors import InputError
from tests.support.formats import bags_of, read, save
from tests.support.plain import id_of
from tests.support.ranks import train

KEY = uuid.UUID("f81d4fae-7dec-11d0-a765-00a0c91e6bf6")
NOON = datetime.datetime(2024, 1, 31, 12, 0, 0, 500_000)
SPELLINGS = [
    (10, [10, 10.0, "10", "10.0", " 10 ", "10.000", Decimal("10.00"), b"10"]),
    (-3, [-3, "-3.0"]),
    (0, [False, "false", "FALSE", -0.0, "-0.0", Decimal("0E-10"), "0E-10"]),
    (1, [True, "true", "True"]),
    (12_345_678, [12_345_678.0, "1.2345678E7"]),
    ("10.50", [Decimal("10.50"), "10.50"]),
    (str(KEY), [pa.array([KEY.bytes], pa.uuid()), pa.array([KEY.bytes], pa.binary(16)), KEY.bytes, str(KEY).upper()]),
    ("sixteen letters!", [pa.array([b"sixteen letters!"], pa.binary(16)), "sixteen letters!\N{NO-BREAK SPACE}"]),
    ("éééééééé", ["éééééééé".encode(), "éééééééé", "e\N{COMBINING ACUTE ACCENT}" * 8]),
    ("2024-01-31 12:00:00.5", [NOON, NOON.isoformat(), "2024-01-31T12:00:00.500Z", str(NOON) + "+00:00"]),
    ("2024-01-31", [NOON.date(), "2024-01-31 00:00:00", "2024-01-31T00:00:00.000"]),
]


def ids_of(array, tmp_path, kind="parquet"):
    return bags_of(read(save(pa.table({"y": [1] * len(array), "id": array}), tmp_path, kind)))


@pytest.mark.parametrize(("meant", "spellings"), SPELLINGS, ids=[str(meant) for meant, _ in SPELLINGS])
def test_each_spelling_of_a_value_is_the_same_id(tmp_path, meant, spellings):
    for value in spellings:
        array = value if isinstance(value, pa.Array) else pa.array([value])
        assert ids_of(array, tmp_path) == [[id_of(meant)]], value
        assert ids_of(pa.ListArray.from_arrays([0, 1], array), tmp_path, "feather") == [[id_of(meant)]], value
        if isinstance(value, str):
            assert ids_of(array, tmp_path, "csv") == ids_of(array, tmp_path, "jsonl") == [[id_of(meant)]], value


@pytest.mark.parametrize("kind", ["parquet", "csv", "jsonl"])
def test_values_that_only_look_alike_stay_apart(tmp_path, kind):
    words = ["007", "7.", "1.10", "1.1", "+7", "-0", "tRue", "truer", "1E7", KEY.hex, "2024-01-31 12:00:00+01:00", "NA"]
    assert ids_of(pa.array(words), tmp_path, kind) == [[id_of(word)] for word in words]


@pytest.mark.parametrize("kind", ["parquet", "csv", "jsonl"])
def test_empty_text_is_no_id_and_among_integers_neither_is_a_word_for_a_gap(tmp_path, kind):
    assert ids_of(pa.array(["5", "", "NA", "null", " "]), tmp_path, kind) == [[5], [], [], [], []]


@pytest.mark.parametrize("kind", ["parquet", "csv", "jsonl"])
def test_an_id_that_a_spreadsheet_has_rounded_is_refused(tmp_path, kind):
    with pytest.raises(InputError, match=r"column 'id': the id '1.23457E\+15' may have lost digits"):
        ids_of(pa.array(["5", "1.23457E+15"]), tmp_path, kind)


def test_pretrained_rows_are_found_under_another_spelling_of_their_id(tmp_path):
    rows = pa.table({"id": pa.array([KEY.bytes], pa.uuid()), "embedding": [[1.0, 2.0]]})
    samples = save(pa.table({"y": [1], "id": [str(KEY).upper()]}), tmp_path, "csv")
    table = {"dim": 2, "features": ["id"], "frozen": True, "init_from": str(save(rows, tmp_path, "parquet"))}
    trained = train(
        {"data": {"train": str(samples), "label": "y"}, "tables": {"t": table}}, keys=[key := ("t", id_of(str(KEY)))]
    )
    assert trained.rows[key].tolist() == [1, 2]


PARTS = st.sampled_from(
    ["0", "7", "-", ".", "E", "a", "_", " ", "NA", "nan", "true", "False", str(KEY), str(KEY).upper()]
)


@settings(max_examples=300)
@given(st.lists(st.none() | st.lists(PARTS, max_size=4).map("".join), max_size=3), st.booleans())
def test_an_id_s_spelling_does_not_depend_on_its_neighbours(cells, integers):
    """A column with nothing odd in it takes a short cut."""
    alone, beside_an_odd_one = (respell_ids(pa.array(x, pa.string()), integers) for x in (cells, [*cells, " 1.0"]))
    assert alone.to_pylist() == beside_an_odd_one.to_pylist()[:-1]
