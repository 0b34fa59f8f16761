"""Reads a table's `init_from` rows in chunks."""

from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa

from app.config import Config, TableConfig
from app.config.schema import LARGEST_WEIGHT
from app.data.columns import flatten, is_list, to_bags, to_floats
from app.data.discovery import list_files
from app.data.files import Column, GroupReader, RowGroup, blaming, find_row_groups
from app.data.ids import BadValueError, is_id, is_number


def _columns(name: str) -> list[Column]:
    key = f"tables.{name}.init_from"
    return [
        Column("id", key, is_id, "integers or strings"),
        Column("embedding", key, lambda kind: is_list(kind) and is_number(kind.value_type), "lists of numbers"),
    ]


def find_pretrained(name: str, table: TableConfig) -> list[RowGroup]:
    assert table.init_from is not None
    key = f"tables.{name}.init_from"
    return find_row_groups(key, list_files(key, [table.init_from]), _columns(name))


def read_pretrained(
    name: str, config: Config, groups: Sequence[RowGroup], chunk_rows: int
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Chunks of ids [rows] and their weights [rows, dim]."""
    reader, table = GroupReader(_columns(name)), config.tables[name]
    for group in groups:
        for first_row, records in reader.pieces(group, chunk_rows):
            with blaming(group.path, first_row, "id"):
                ids = to_bags(records["id"], rows=table.rows)
                if not ids.lengths.all():
                    raise BadValueError(int(ids.lengths.argmin()), "the id is null. Drop the row")
            with blaming(group.path, first_row, "embedding"):
                weights = _vectors(records["embedding"], name, table.dim, config.embedding_of(table).dtype)
            yield ids.values, weights


def _vectors(array: pa.Array, name: str, dim: int, dtype: str) -> np.ndarray:
    lengths, elements = flatten(array)
    if (wrong := lengths != dim).any():
        at = int(wrong.argmax())
        raise BadValueError(at, f"it has {lengths[at]} numbers, but tables.{name}.dim is {dim}. Make them agree")
    try:
        numbers = to_floats(elements, null=np.nan)
        if (beyond := np.abs(numbers) > LARGEST_WEIGHT[dtype]).any():
            at = int(beyond.argmax())
            raise BadValueError(at, f"{numbers[at]} is too large for {dtype}. Set tables.{name}.dtype=float32")
        return numbers.reshape(-1, dim)
    except BadValueError as error:
        raise BadValueError(error.index // dim, str(error)) from None
