"""Tables from and to TorchRec: an `EmbeddingBagCollection`'s state dict, or a `torch.distributed.checkpoint` folder."""

import math
import pickle
import re
import shutil
import warnings
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import safetensors
import torch
import torch.distributed.checkpoint as dcp

from app.errors import InputError
from app.serving.description import Description, Table, file_name
from app.serving.scorer import require_whole
from app.serving.staging import refuse_if_taken, staged
from app.serving.table_files import decode, read_file
from app.serving.trained import Trained
from app.storage.scratch import scratch_folder
from app.uris import is_uri

_KEY = re.compile(r"(?:.*\.)?embedding_bags\.([^.]+)\.weight")
_CHUNK_NUMBERS = 2**23


def import_tables(source: Path, out: str, scratch: Path) -> dict[str, dict[str, Any]]:
    """Writes a Parquet file for each table. Returns the tables' settings, for a config."""
    refuse_if_taken(out)
    tables: dict[str, dict[str, Any]] = {}
    with staged(out, scratch) as folder, scratch_folder(scratch) as spare:
        folder.mkdir()
        for key, weights in _weights_in(source, spare):
            if (name := key.split(".")[-2]) in tables:
                raise InputError(f"{source} has several tables named {name!r}. Save one collection's state dict.")
            file = f"{file_name(name)}.parquet"
            _write_table(weights, folder / file)
            tables[name] = {"dim": weights.shape[1], "rows": len(weights), "init_from": f"{out.rstrip('/')}/{file}"}
        if not tables:
            raise InputError(
                f"{source} has no key like embedding_bags.NAME.weight. Give a TorchRec model's state dict."
            )
    return tables


def _weights_in(source: Path, spare: Path) -> Iterator[tuple[str, torch.Tensor]]:
    """Tensors that are backed by files, so that they need not fit in memory."""
    try:
        if source.is_dir():
            for key, stored in dcp.FileSystemReader(source).read_metadata().state_dict_metadata.items():
                if _KEY.fullmatch(key) and isinstance(stored, dcp.TensorStorageMetadata):
                    state = {key: _on_disk(spare / "weights", stored.size, stored.properties.dtype)}
                    with warnings.catch_warnings(action="ignore"):
                        dcp.load(state, checkpoint_id=source, no_dist=True)
                    yield key, state[key]
        elif source.suffix == ".safetensors":
            with safetensors.safe_open(source, "pt") as file:
                yield from ((key, file.get_tensor(key)) for key in file.keys() if _KEY.fullmatch(key))  # noqa: SIM118
        else:
            yield from _tables_in(torch.load(source, "cpu", weights_only=True, mmap=True))
    except (
        OSError,
        RuntimeError,
        EOFError,
        pickle.PickleError,
        safetensors.SafetensorError,
        dcp.CheckpointException,
    ) as error:
        raise InputError(
            f"Cannot read {source}: {str(error).strip().splitlines()[0]:.200} Give a state dict of plain tensors, "
            "saved by torch.save or safetensors, or a torch.distributed.checkpoint folder."
        ) from None


def _tables_in(state: Any) -> Iterator[tuple[str, torch.Tensor]]:
    for key, value in state.items() if isinstance(state, dict) else []:
        if isinstance(value, torch.Tensor) and _KEY.fullmatch(str(key)):
            yield key, value
        yield from _tables_in(value)


def _on_disk(path: Path, shape: Sequence[int], dtype: torch.dtype = torch.float32) -> torch.Tensor:
    """Zeros."""
    path.unlink(missing_ok=True)
    if not math.prod(shape):
        return torch.zeros(*shape, dtype=dtype)
    return torch.from_file(str(path), shared=True, size=math.prod(shape), dtype=dtype).view(*shape)


def _write_table(weights: torch.Tensor, path: Path) -> None:
    if weights.ndim != 2 or not weights.is_floating_point():
        raise InputError(f"The table {path.stem!r} is not a matrix of floats. Give the model before it is quantised.")
    dim = weights.shape[1]
    schema = pa.schema({"id": pa.int64(), "embedding": pa.list_(pa.float32(), dim)})
    chunk = _CHUNK_NUMBERS // dim + 1
    with pq.ParquetWriter(path, schema, use_dictionary=False) as writer:
        for start in range(0, len(weights), chunk):
            part = weights[start : start + chunk].detach().float().numpy()
            vectors = pa.FixedSizeListArray.from_arrays(part.ravel(), dim)
            writer.write_table(pa.table([np.arange(start, start + len(part)), vectors], schema=schema))


def export_tables(model: Trained, out: str, prefix: str, scratch: Path) -> None:
    """A path that ends in .pt gets a state dict, and any other a checkpoint folder.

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
