"""Opens one of an export's Parquet files, and checks its bytes before they are used.

Three checksums cover a file: one of its footer, one of its index (all else but the vectors), and one for each vector.
Version 1 has none of them, only Parquet's own of each page, so there the footer must agree with all that is known.
"""

import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from ...kernels.hashing import xxh64
from ...kernels.jit import kernel
from .description import Precision, Table, damaged

SCALE_AND_BIAS = 8
_TAIL = 8  # The footer's length, and "PAR1".


def id_column(table: Table) -> str:
    """Return the name of the column that has the ids as integers."""
    return "id_hash" if table.named else "id"


def row_bytes(dim: int, dtype: Precision) -> int:
    """Return the size of one stored vector."""
    return dim + SCALE_AND_BIAS if dtype == "int8" else dim * np.dtype(dtype).itemsize


def vector_type(dim: int, dtype: Precision) -> pa.DataType:
    """Return the Arrow type of the `embedding` column."""
    if dtype == "int8":
        return pa.binary(row_bytes(dim, dtype))
    return pa.list_(pa.field("element", pa.from_numpy_dtype(np.dtype(dtype)), nullable=False), dim)


def vector_bytes(vectors: pa.ChunkedArray, width: int) -> np.ndarray:
    """Return the `embedding` column as uint8 [rows, width]."""
    whole = vectors.combine_chunks()
    data = (whole.flatten() if pa.types.is_fixed_size_list(whole.type) else whole).buffers()[1]
    return np.frombuffer(data or b"", np.uint8, len(whole) * width).reshape(-1, width)


def group_rows(footer: pq.FileMetaData) -> np.ndarray:
    """Return each row group's number of rows. Only a file without rows has an empty one, which is left out."""
    rows = [footer.row_group(group).num_rows for group in range(footer.num_row_groups)]
    return np.array(rows if any(rows) else [], np.int64)


def vector_offset(footer: pq.FileMetaData, group: int, width: int) -> int:
    """Return the byte at which a row group's vectors begin.

    Call it only after the footer's checksum has matched, or those vectors have been read. Asked here about a column
    whose entry is damaged, pyarrow aborts the process.
    """
    chunk = (entry := footer.row_group(group)).column(1)
    return chunk.data_page_offset + chunk.total_compressed_size - entry.num_rows * width


def vector_spans(footer: pq.FileMetaData, width: int) -> tuple[np.ndarray, np.ndarray]:
    """Return `group_rows`, and each group's `vector_offset`."""
    rows = group_rows(footer)
    return rows, np.array([vector_offset(footer, group, width) for group in range(len(rows))], np.int64)


def row_checksums(stored: np.ndarray) -> np.ndarray:
    """Return the low half of each row's XXH64, for uint8 [rows, bytes]."""
    return _row_checksums(np.require(stored, requirements=["C", "W"]).ravel(), stored.shape[1])


@kernel
def _row_checksums(data: np.ndarray, width: int) -> np.ndarray:
    sums = np.empty(len(data) // width, np.uint32)
    for i in range(len(sums)):
        sums[i] = np.uint32(xxh64(data, i * width, (i + 1) * width))
    return sums


def footer_crc32(file: pa.NativeFile) -> int:
    """Return the checksum of a Parquet file's footer."""
    start = _footer_start(file)
    return zlib.crc32(file.read_at(file.size() - start, start))


def index_crc32(file: pa.NativeFile, footer: pq.FileMetaData, width: int) -> int:
    """Return the checksum of the bytes before the footer that are not vectors."""
    rows, offsets = vector_spans(footer, width)
    crc = 0
    for start, stop in zip([0, *(offsets + rows * width)], [*offsets, _footer_start(file)], strict=True):
        crc = zlib.crc32(file.read_at(stop - start, start), crc)
    return crc


def _footer_start(file: pa.NativeFile) -> int:
    return max(0, file.size() - _TAIL - int.from_bytes(file.read_at(4, file.size() - _TAIL), "little"))


@contextmanager
def open_checked(folder: Path, table: Table, number: int, dtype: Precision) -> Iterator[pq.ParquetFile]:
    """Open one of a table's files, and check its footer and index. Reads then check each page.

    A failure to read the file, also inside the block, raises an InputError that names it.
    """
    path = folder / table.path(number)
    try:
        with pa.OSFile(str(path)) as file:
            _require(file.size() == table.file_bytes[number])
            _require(not table.has_checksums or footer_crc32(file) == table.footer_crc32[number])
            parquet = pq.ParquetFile(file, page_checksum_verification=True)
            if table.has_checksums:
                _require(index_crc32(file, parquet.metadata, row_bytes(table.dim, dtype)) == table.index_crc32[number])
            else:
                _check_footer(parquet, table, dtype, file.size())
            yield parquet
    except (OSError, ValueError, LookupError, pa.ArrowException):
        raise damaged(path) from None


def read_columns(parquet: pq.ParquetFile, names: list[str] | None = None) -> pa.Table:
    """Read whole columns, and check that they have as many rows as the footer says."""
    content = parquet.read(names, use_threads=False)
    _require(len(content) == parquet.metadata.num_rows)
    return content


def _check_footer(parquet: pq.ParquetFile, table: Table, dtype: Precision, size: int) -> None:
    """Check a version 1 footer, which has no checksum, against what the description implies."""
    types = {"id": pa.string(), "embedding": vector_type(table.dim, dtype), "step": pa.int32()}
    for name, kind in (types | {id_column(table): pa.int64()}).items():
        _require(parquet.schema_arrow.field(name).equals(pa.field(name, kind, nullable=False)))
    _require(parquet.schema_arrow.names[:2] == ["id", "embedding"])
    rows, width = group_rows(parquet.metadata), row_bytes(table.dim, dtype)
    _require(bool((rows > 0).all()) and rows.sum() == parquet.metadata.num_rows <= size // width)


def _require(holds: bool) -> None:
    if not holds:
        raise ValueError("not as it was written")
