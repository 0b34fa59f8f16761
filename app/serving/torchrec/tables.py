"""Tables from and to TorchRec: an `EmbeddingBagCollection`'s state dict, or a `torch.distributed.checkpoint` folder."""

import math
import pickle
import shutil
import struct
import warnings
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any
from urllib.parse import quote

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
import torch.distributed.checkpoint as dcp

from ...errors import InputError
from ...storage.scratch import scratch_folder
from ...text.uris import is_uri, join
from ..exports.description import Description, Table, file_name
from ..exports.table_files import decode, read_file
from ..runtime.scorer import require_whole
from ..staging import refuse_if_taken, staged
from ..trained import Trained
from .sources import StoredTable, stored_tables

_READ_ERRORS = (
    OSError,
    RuntimeError,
    EOFError,
    ValueError,
    KeyError,
    TypeError,
    pickle.PickleError,
    struct.error,
    zipfile.BadZipFile,
)
_CHUNK_NUMBERS = 2**23


def import_tables(source: Path, out: str, scratch: Path) -> dict[str, dict[str, Any]]:
    """Write a Parquet file for each table in `source`, and return the tables' settings, for a config."""
    refuse_if_taken(out)
    tables: dict[str, dict[str, Any]] = {}
    with staged(out, scratch) as folder, scratch_folder(scratch) as spare:
        folder.mkdir()
        for table in _tables_of(source, spare):
            if table.name in tables:
                raise InputError(f"{source} has several tables named {table.name!r}. Save one collection's state dict.")
            file = f"{file_name(table.name)}.parquet"
            _write_table(table, source, folder / file)
            location = join(out, quote(file) if is_uri(out) else file)
            tables[table.name] = {"dim": table.shape[1], "rows": table.shape[0], "init_from": location}
        if not tables:
            raise InputError(
                f"{source} has no key like embedding_bags.NAME.weight. Give a TorchRec model's state dict."
            )
    return tables


@contextmanager
def _reading(source: Path) -> Iterator[None]:
    try:
        yield
    except _READ_ERRORS as error:
        reason = str(error).strip().partition("\n")[0].rstrip(".")
        raise InputError(
            f"Cannot read {source}: {reason:.200}. Give a state dict of plain tensors, "
            "saved by torch.save or safetensors, or a torch.distributed.checkpoint folder."
        ) from None


def _tables_of(source: Path, spare: Path) -> Iterator[StoredTable]:
    with _reading(source):
        yield from stored_tables(source, spare)


def _on_disk(path: Path, shape: Sequence[int]) -> torch.Tensor:
    """Return a tensor of zeros that is backed by a file, so that it may be larger than memory."""
    path.unlink(missing_ok=True)
    if not math.prod(shape):
        return torch.zeros(*shape)
    return torch.from_file(str(path), shared=True, size=math.prod(shape)).view(*shape)


def _write_table(table: StoredTable, source: Path, path: Path) -> None:
    if len(table.shape) != 2 or not table.shape[1] or not table.dtype.is_floating_point:
        raise InputError(f"The table {table.name!r} is not a matrix of floats. Give the model before it is quantised.")
    rows, dim = table.shape
    schema = pa.schema({"id": pa.int64(), "embedding": pa.list_(pa.float32(), dim)})
    chunk = _CHUNK_NUMBERS // dim + 1
    with pq.ParquetWriter(path, schema, use_dictionary=False) as writer:
        for start in range(0, rows, chunk):
            with _reading(source):
                part = table.read(start, min(start + chunk, rows))
            vectors = pa.FixedSizeListArray.from_arrays(part.ravel(), dim)
            writer.write_table(pa.table([np.arange(start, start + len(part)), vectors], schema=schema))


def export_tables(model: Trained, out: str, prefix: str, scratch: Path) -> None:
    """Write a model's tables for TorchRec: a state dict if `out` ends in .pt, and else a checkpoint folder.

    A table without `rows` is numbered anew, and `OUT.ids/NAME.parquet` then has each row's id.
    """
    require_whole(model.description, model.location)
    if is_uri(out):
        raise InputError(f"{out} is a URI. Give a local path, and upload it afterwards.")
    refuse_if_taken(out)
    config, state = model.description.config, {}
    if renumbered := any(table.rows is None for table in config.tables.values()):
        refuse_if_taken(f"{out}.ids")
    with model.as_export(scratch) as (folder, description), scratch_folder(scratch) as spare:
        (spare / "ids").mkdir()
        for number, table in enumerate(description.tables):
            rows = config.tables[table.name].rows
            weights = _on_disk(spare / str(number), (table.rows if rows is None else rows, table.dim))
            ids = spare / "ids" / f"{file_name(table.name)}.parquet" if rows is None else None
            _fill(weights, folder, description, table, ids)
            state[f"{prefix}embedding_bags.{table.name}.weight"] = weights
        if renumbered:
            with staged(f"{out}.ids", scratch) as path:
                shutil.copytree(spare / "ids", path)
        with staged(out, scratch) as path, warnings.catch_warnings(action="ignore"):
            if out.endswith((".pt", ".pth")):
                torch.save(state, path)
            else:
                dcp.save(state, checkpoint_id=path, no_dist=True)


def _fill(weights: torch.Tensor, folder: Path, description: Description, table: Table, ids: Path | None) -> None:
    """Copy a table's rows into `weights`: by id, or in file order if their ids go to the file `ids`."""
    at = 0
    schema = pa.schema({"id": pa.string() if table.named else pa.int64(), "row": pa.int64()})
    with pq.ParquetWriter(ids, schema) if ids else nullcontext() as writer:
        for number in range(len(table.file_bytes)):
            rows = read_file(folder, table, number, description.dtype)
            places = np.arange(at, at + len(rows.ids)) if writer else rows.ids
            at += len(rows.ids)
            inside = (places >= 0) & (places < len(weights))  # `rows` may have been lowered since a row was trained.
            weights.numpy()[places[inside]] = decode(rows.stored, description.dtype)[inside]
            if writer:
                writer.write_table(pa.table([rows.names if table.named else rows.ids, places], schema=schema))
