"""Finds where TorchRec's tables lie in saved files, so that they can be read some rows at a time.

PyTorch and safetensors read or map a whole tensor, which fails if it is larger than memory.
"""

import io
import json
import re
import shutil
import struct
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.metadata import MetadataIndex

_KEY = re.compile(r"(?:.*\.)?embedding_bags\.([^.]+)\.weight")
_SAFETENSORS_FLOATS = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
}
_ZIP_HEADER = struct.Struct("<26xHH")


@dataclass(frozen=True)
class Block:
    """A table, or one rank's rectangle of it, in a file."""

    path: Path
    start: int
    """The byte at which the first number lies."""
    layout: torch.Tensor
    """A tensor with the block's shape, strides and type. It has no data, unless PyTorch had to map the file."""
    corner: tuple[int, ...] = (0, 0)
    """The table's row and column of the first number."""

    def read(self, first: int, stop: int) -> torch.Tensor:
        """Return the block's own rows from `first` to before `stop`."""
        if not self.layout.is_meta:
            return self.layout[first:stop].detach()
        shape, size = (stop - first, self.layout.shape[1]), self.layout.element_size()
        row_stride, column_stride = (stride * size for stride in self.layout.stride())
        span = (shape[0] - 1) * row_stride + (shape[1] - 1) * column_stride + size
        mapped = np.memmap(self.path, np.uint8, "r", self.start + first * row_stride, span)
        numbers = np.ndarray(shape, f"i{size}", mapped, strides=(row_stride, column_stride))
        return torch.from_numpy(numbers.copy()).view(self.layout.dtype)


@dataclass(frozen=True)
class StoredTable:
    """A saved table, made up of one block or of each rank's."""

    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    blocks: list[Block]

    def read(self, first: int, stop: int) -> np.ndarray:
        """Return the rows from `first` to before `stop`, as float32."""
        rows = torch.empty(stop - first, self.shape[1])
        for block in self.blocks:
            (top, left), (height, width) = block.corner, block.layout.shape
            low, high = max(first, top), min(stop, top + height)
            if low < high and width:
                rows[low - first : high - first, left : left + width] = block.read(low - top, high - top)
        return rows.numpy()


def stored_tables(source: Path, spare: Path) -> Iterator[StoredTable]:
    """Yield the tables of a checkpoint folder, a safetensors file or a `torch.save` file.

    `spare` is a scratch folder, for shards that must be decompressed.
    """
    if source.is_dir():
        yield from _in_checkpoint(source, spare)
        return
    for key, block in _in_safetensors(source) if source.suffix == ".safetensors" else _in_state_dict(source):
        yield StoredTable(key.split(".")[-2], tuple(block.layout.shape), block.layout.dtype, [block])


def _in_safetensors(path: Path) -> Iterator[tuple[str, Block]]:
    with path.open("rb") as file:
        (length,) = struct.unpack("<Q", file.read(8))
        if length > min(path.stat().st_size, 10**8):  # The format's own limit.
            raise ValueError("It does not start as a safetensors file does.")
        header = json.loads(file.read(length))
    for key in filter(_KEY.fullmatch, header):
        dtype = _SAFETENSORS_FLOATS.get(header[key]["dtype"], torch.uint8)
        layout, (start, stop) = (
            torch.empty(header[key]["shape"], dtype=dtype, device="meta"),
            header[key]["data_offsets"],
        )
        if dtype.is_floating_point and stop - start != layout.nbytes:
            raise ValueError(f"The size of {key} does not fit its shape.")
        yield key, Block(path, 8 + length + start, layout)


def _in_state_dict(path: Path) -> list[tuple[str, Block]]:
    try:
        saved = _Saved(path, 0, path.stat().st_size)
        return [(key, saved.block_of(tensor)) for key, tensor in _tables_in(saved.content)]
    except (NotImplementedError, ValueError):
        # PyTorch cannot load sparse or quantised tensors without their data, or place those of a file zipped anew.
        mapped = torch.load(path, "cpu", weights_only=True, mmap=True)
        if any(tensor.is_meta for _, tensor in _tables_in(mapped)):
            raise ValueError("Its tables were saved without their numbers.") from None
        return [(key, Block(path, 0, tensor)) for key, tensor in _tables_in(mapped)]


def _tables_in(state: Any) -> Iterator[tuple[str, torch.Tensor]]:
    for key, value in state.items() if isinstance(state, dict) else []:
        if isinstance(value, torch.Tensor) and _KEY.fullmatch(str(key)):
            yield key, value
        yield from _tables_in(value)


def _in_checkpoint(folder: Path, spare: Path) -> Iterator[StoredTable]:
    reader = dcp.FileSystemReader(folder)
    metadata = reader.read_metadata()
    for key, stored in metadata.state_dict_metadata.items():
        if not (_KEY.fullmatch(key) and isinstance(stored, dcp.TensorStorageMetadata)):
            continue
        blocks = []
        for number, chunk in enumerate(chunk for chunk in stored.chunks if chunk.sizes.numel()):
            place = metadata.storage_data[MetadataIndex(key, chunk.offsets)]
            path, start, length = folder / place.relative_path, place.offset, place.length
            if place.transform_descriptors:  # It is compressed, and so can be read only from its start.
                with _Span(path, start, length) as packed, (path := spare / str(number)).open("wb") as copy:
                    transforms: Any = reader.transforms
                    shutil.copyfileobj(
                        transforms.transform_load_stream(None, place.transform_descriptors, packed), copy
                    )
                    start, length = 0, copy.tell()
            saved = _Saved(path, start, length)
            blocks.append(saved.block_of(saved.content, tuple(chunk.offsets)))
        if sum(block.layout.numel() for block in blocks) != stored.size.numel():
            raise ValueError(f"Its shards do not add up to {key}.")
        yield StoredTable(key.split(".")[-2], tuple(stored.size), stored.properties.dtype, blocks)


class _Saved:
    """What one call of `torch.save` wrote to a stretch of a file: a zip archive, with a member for each storage."""

    def __init__(self, path: Path, start: int, length: int) -> None:
        self._path, self._start, self._sizes = path, start, dict[int, int]()
        with _Span(path, start, length) as file:
            for member in zipfile.ZipFile(file).infolist():
                file.seek(member.header_offset)
                names = sum(_ZIP_HEADER.unpack(file.read(_ZIP_HEADER.size)))
                if member.compress_type == zipfile.ZIP_STORED:
                    self._sizes[file.tell() + names] = member.file_size
            file.seek(0)
            self.content = torch.load(io.BufferedReader(file), "meta", weights_only=True)

    def block_of(self, tensor: torch.Tensor, corner: tuple[int, ...] = (0, 0)) -> Block:
        storage = tensor.untyped_storage()
        # PyTorch works this out from how it lays out its own archives.
        offset = getattr(storage, "_checkpoint_offset", None)
        if offset is None or self._sizes.get(offset) != storage.nbytes():
            raise ValueError("A tensor is not where PyTorch would have written it.")
        start = self._start + offset + int(tensor.storage_offset()) * tensor.element_size()
        return Block(self._path, start, tensor, corner)


class _Span(io.RawIOBase):
    """A stretch of a file, as a file."""

    def __init__(self, path: Path, start: int, length: int) -> None:
        self._file, self._start, self._length, self._at = path.open("rb"), start, length, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._at = max(0, offset + (0, self._at, self._length)[whence])
        return self._at

    def readinto(self, buffer: Any) -> int:
        self._file.seek(self._start + self._at)
        count = self._file.readinto(memoryview(buffer)[: max(0, self._length - self._at)])
        self._at += count
        return count

    def close(self) -> None:
        self._file.close()
        super().close()
