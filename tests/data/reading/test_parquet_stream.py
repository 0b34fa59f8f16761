import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from app.data.reading.parquet_stream import write_stream


@pytest.mark.parametrize(
    ("pieces", "rows", "group_bytes", "groups"),
    [(9, 2**18, 2**30, [2**20, 2**20, 2**18]), (5, 100, 250, [200, 200, 100]), (2, 100, 1, [100, 100])],
)
def test_row_groups_fill_up_to_their_limit_of_rows_or_bytes(tmp_path, pieces, rows, group_bytes, groups):
    tables = [pa.table({"x": np.full(rows, number, np.int8)}) for number in range(pieces)]
    assert write_stream(tmp_path / "a.parquet", iter(tables), group_bytes) == pieces * rows
    file = pq.ParquetFile(tmp_path / "a.parquet")
    assert [file.metadata.row_group(number).num_rows for number in range(file.num_row_groups)] == groups
    assert file.read() == pa.concat_tables(tables)
