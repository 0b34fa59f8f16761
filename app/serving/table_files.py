"""An export's Parquet files. They are plain enough that a row can be read straight from its bytes."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from app.errors import InputError, StorageError
from app.serving.description import Precision, Table, damaged

_GROUP_ROWS, _GROUP_BYTES = 2**14, 2**23
_SCALE_AND_BIAS = 8


@dataclass(frozen=True)
class Rows:
    ids: np.ndarray  # int64
    steps: np.ndarray  # int32
    stored: np.ndarray  # uint8 [rows, bytes]
    names: pa.Array | None = None

    def take(self, chosen: np.ndarray) -> "Rows":
        names = None if self.names is None else self.names.take(chosen)
        return Rows(self.ids[chosen], self.steps[chosen], self.stored[chosen], names)

    @staticmethod
    def empty(width: int) -> "Rows":
        return Rows(np.empty(0, np.int64), np.empty(0, np.int32), np.empty((0, width), np.uint8))

    @staticmethod
    def newest(parts: list["Rows"]) -> "Rows":
        """Each id's first row among the parts, by rising id."""
        rows = Rows(
            np.concatenate([part.ids for part in parts]),
            np.concatenate([part.steps for part in parts]),
            np.concatenate([part.stored for part in parts]),
            None if parts[0].names is None else pa.concat_arrays([part.names for part in parts]),
        )
        return rows.take(np.unique(rows.ids, return_index=True)[1])


def id_column(table: Table) -> str:
    """The one that has the ids as integers."""
    return "id_hash" if table.named else "id"


def row_bytes(dim: int, dtype: Precision) -> int:
    return dim + _SCALE_AND_BIAS if dtype == "int8" else dim * np.dtype(dtype).itemsize


def encode(weights: np.ndarray, dtype: Precision, name: str) -> np.ndarray:
    """int8 is FBGEMM's fused row: a byte for each number, then the scale and the bias as float32."""
    if dtype == "float16" and np.abs(weights).max(initial=0) > np.finfo(np.float16).max:
        raise InputError(f"The table {name!r} has weights that are too large for float16. Export it as float32.")
    if dtype != "int8":
        return weights.astype(dtype, copy=False).view(np.uint8)
    bias = weights.min(axis=1, keepdims=True)
    scale = weights.max(axis=1, keepdims=True) / np.float32(255) - bias / np.float32(255)
    levels = np.rint((weights - bias) / np.where(scale > 0, scale, 1)).clip(0, 255).astype(np.uint8)
    return np.concatenate([levels, scale.view(np.uint8), bias.view(np.uint8)], axis=1)


def decode(stored: np.ndarray, dtype: Precision) -> np.ndarray:
    if dtype != "int8":
        return stored.view(dtype).astype(np.float32, copy=False)
    scale, bias = stored[:, -_SCALE_AND_BIAS:].copy().view(np.float32).T[:, :, None]
    return stored[:, :-_SCALE_AND_BIAS] * scale + bias


def write_file(path: Path, rows: Rows, table: Table, dtype: Precision) -> int:
    """Returns its size. Each row group's vectors are one uncompressed page, which ends with their bytes."""
    columns = {
        "id": pa.array(rows.ids),
        "embedding": _vectors(rows.stored, table.dim, dtype),
        "step": pa.array(rows.steps),
    }
    if rows.names is not None:
        columns |= {"id": pc.coalesce(rows.names, columns["id"].cast(pa.string())), "id_hash": columns["id"]}
    schema = pa.schema(pa.field(name, array.type, nullable=False) for name, array in columns.items())
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(
        pa.table(columns, schema),
        path,
        row_group_size=min(_GROUP_ROWS, _GROUP_BYTES // rows.stored.shape[1]),
        compression={name: "zstd" for name in columns if name != "embedding"},
        use_dictionary=False,
        write_statistics=["id"],
        data_page_size=4 * _GROUP_BYTES,
        write_batch_size=_GROUP_BYTES,
        write_page_checksum=True,
    )
    _check_offsets(path, rows.stored)
    return path.stat().st_size


def _vectors(stored: np.ndarray, dim: int, dtype: Precision) -> pa.Array:
    count, width = stored.shape
    content = pa.py_buffer(np.ascontiguousarray(stored))
    if dtype == "int8":
        return pa.Array.from_buffers(pa.binary(width), count, [None, content])
    number = pa.field("element", pa.from_numpy_dtype(np.dtype(dtype)), nullable=False)
    numbers = pa.Array.from_buffers(number.type, count * dim, [None, content])
    return pa.FixedSizeListArray.from_arrays(numbers, type=pa.list_(number, dim))


def _check_offsets(path: Path, stored: np.ndarray) -> None:
    """That each row group's first vector lies where a lookup will seek it."""
    width = stored.shape[1]
    with path.open("rb") as file:
        for first, offset in zip(*vector_offsets(pq.read_metadata(path), width), strict=True):
            file.seek(offset)
            if file.read(width) != stored[first].tobytes():
                raise StorageError(
                    f"pyarrow {pa.__version__} lays out Parquet pages in a new way. Install an older one."
                )


def vector_offsets(footer: pq.FileMetaData, width: int) -> tuple[np.ndarray, np.ndarray]:
    """For each row group, its first row's number and the byte at which its vectors begin."""
    groups = [group for group in map(footer.row_group, range(footer.num_row_groups)) if group.num_rows]
    rows = np.array([group.num_rows for group in groups], np.int64)
    ends = [chunk.data_page_offset + chunk.total_compressed_size for chunk in (group.column(1) for group in groups)]
    return np.cumsum(rows) - rows, np.array(ends, np.int64) - rows * width


def open_file(folder: Path, table: Table, number: int) -> pq.ParquetFile:
    path = folder / table.path(number)
    try:
        if path.stat().st_size == table.file_bytes[number]:
            return pq.ParquetFile(path, page_checksum_verification=True)
    except (OSError, pa.ArrowException):
        pass
    raise damaged(path)


def read_columns(folder: Path, table: Table, number: int, names: list[str] | None = None) -> pa.Table:
    with open_file(folder, table, number) as file:
        try:
            return file.read(names, use_threads=False)
        except (OSError, pa.ArrowException):
            raise damaged(folder / table.path(number)) from None


def read_file(folder: Path, table: Table, number: int, dtype: Precision) -> Rows:
    content = read_columns(folder, table, number)
    width = row_bytes(table.dim, dtype)
    vectors = content["embedding"].combine_chunks()
    data = (vectors if dtype == "int8" else vectors.flatten()).buffers()[1]
    stored = np.frombuffer(data or b"", np.uint8, len(content) * width).reshape(-1, width)
    names = content["id"].combine_chunks() if table.named else None
    return Rows(content[id_column(table)].to_numpy(), content["step"].to_numpy(), stored, names)
