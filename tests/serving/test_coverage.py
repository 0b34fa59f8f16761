"""Scoring says how many of each table's ids have a row."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.support.plain import id_of
from tests.support.servers import embank


def share(shop, rows, table, *columns):
    cells = [cell for column in columns for cell in rows[column].to_pylist()]
    ids = [x for cell in cells for x in (cell if isinstance(cell, list) else [cell]) if x is not None]
    return sum((table, id_of(x)) in shop.plain.rows for x in ids) / len(ids)


def test_the_commands_give_each_table_s_share_and_warn_of_one_that_knows_no_id(shop, tmp_path):
    tags = [tags and [tag.upper() for tag in tags] for tags in shop.rows["tags"].to_pylist()]
    rows = shop.rows.drop_columns("tags").append_column("tags", pa.array(tags))
    pq.write_table(rows.append_column("clicked", pa.array([0, 1] * 75)), tmp_path / "a.parquet", row_group_size=40)
    user, item = share(shop, rows, "user", "user"), share(shop, rows, "item", "item", "history")
    assert 0.5 < min(user, item) <= max(user, item) < 1

    evaluated = embank("eval", shop.folder / "export", "a.parquet", "--json", cwd=tmp_path)
    predicted = embank("predict", shop.folder / "export", "a.parquet", "scores.parquet", cwd=tmp_path)
    for done in (evaluated, predicted):
        assert done.returncode == 0, done.stderr
        assert f"user {user:.1%}, item {item:.1%}, tag_sum 0.0%, tag_mean 0.0%" in done.stderr
        warnings = [line.split("'")[1] for line in done.stderr.splitlines() if line.startswith("Warning")]
        assert warnings == ["tag_sum", "tag_mean"]
    shares = json.loads(evaluated.stdout)["ids_with_row"]
    assert shares == pytest.approx({"user": user, "item": item, "tag_sum": 0, "tag_mean": 0})


def test_a_table_whose_columns_are_empty_is_warned_of(shop, scored, tmp_path, caplog):
    pq.write_table(shop.rows.drop_columns("user").append_column("user", pa.nulls(150)), tmp_path / "a.parquet")
    scored(shop.folder / "export", tmp_path / "a.parquet")
    (warning,) = [record.getMessage() for record in caplog.records if record.levelname == "WARNING"]
    assert "no id for the table 'user'" in warning
