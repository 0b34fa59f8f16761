"""A checkpoint's rows: records in order of table and partition, behind a directory of where each lies."""

import struct
import zlib
from collections.abc import Callable, Iterator

import numpy as np

from ..kernels.copying import bytes_of, copy_rows
from ..kernels.hashing import PARTITIONS, partitions_of
from ..storage.layout import RowLayout
from ..storage.segment import checksums
from .folder import Folder
from .manifest import DamageError, RowFile, missing_as_damage

_HEADER = struct.Struct("<8sIIII")  # magic, version, bytes in a record, entries, CRC-32 of the entries
_ENTRY = np.dtype([("partition", "<u2"), ("table", "<u2"), ("records", "<u4")])
_MAGIC, _VERSION = b"EMBANKCK", 1
_READ_BYTES = 16 * 2**20


def encode_rows(name: str, records: np.ndarray, layout: RowLayout, scratch: np.ndarray) -> tuple[RowFile, memoryview]:
    """Encode records as a row file. Return its entry for the manifest, and its content, a view of `scratch`."""
    partitions = partitions_of(records["id"])
    keys = records["table"].astype(np.int64) * PARTITIONS + partitions
    distinct, counts = np.unique(keys, return_counts=True)
    entries = np.empty(len(distinct), _ENTRY)
    entries["table"], entries["partition"] = np.divmod(distinct, PARTITIONS)
    entries["records"] = counts
    header = _HEADER.pack(_MAGIC, _VERSION, records.itemsize, len(entries), zlib.crc32(entries.tobytes()))
    head = np.frombuffer(header + entries.tobytes(), np.uint8)
    size = len(head) + records.nbytes
    scratch[: len(head)] = head
    copy_rows(scratch[len(head) : size].reshape(len(records), -1), None, bytes_of(records), np.argsort(keys))
    tables = np.unique(entries["table"]).tolist()
    span = [int(partitions.min()), int(partitions.max())]
    file = RowFile(name, size, len(records), layout.dim, layout.state, tables, span, layout.dtype)
    return file, scratch[:size].data


def read_rows(
    folder: Folder, file: RowFile, wanted: Callable[[np.ndarray, np.ndarray], np.ndarray] | None = None
) -> Iterator[np.ndarray]:
    """Yield a row file's records in chunks. Raises DamageError if they fail a check.

    `wanted` takes the tables and partitions of the file's directory, and returns a mask of those to read.
    """
    record = file.record
    first_record = file.bytes - file.records * record.itemsize
    entries = _read_directory(folder, file, first_record)
    chosen = np.ones(len(entries), bool) if wanted is None else wanted(entries["table"], entries["partition"])
    starts = np.concatenate([[0], np.cumsum(entries["records"], dtype=np.int64)])
    edges = starts[np.flatnonzero(np.diff(chosen, prepend=False, append=False))].tolist()
    chunk = max(1, _READ_BYTES // record.itemsize)
    for first, stop in zip(edges[::2], edges[1::2], strict=True):
        for start in range(first, stop, chunk):
            offset = first_record + start * record.itemsize
            content = _read_exactly(folder, file, offset, min(chunk, stop - start) * record.itemsize)
            records = np.frombuffer(bytearray(content), record)
            if (wrong := checksums(records) != records["checksum"]).any():
                byte = offset + wrong.argmax() * record.itemsize
                raise DamageError(file.name, f"the checksum of the row at byte {byte} does not match")
            if not np.isin(records["table"], file.tables).all():
                raise DamageError(file.name, "it holds rows of a table that its manifest does not name")
            yield records


def _read_directory(folder: Folder, file: RowFile, size: int) -> np.ndarray:
    """Read and check a row file's directory. `size` is the number of bytes before the first record."""
    count, rest = divmod(size - _HEADER.size, _ENTRY.itemsize)
    if rest or not 0 < count <= file.records:
        raise DamageError(file.name, "its manifest gives it an impossible size")
    head = _read_exactly(folder, file, 0, size)
    if _HEADER.unpack_from(head) != (_MAGIC, _VERSION, file.record.itemsize, count, zlib.crc32(head[_HEADER.size :])):
        raise DamageError(file.name, "its directory's checksum does not match")
    entries = np.frombuffer(head, _ENTRY, offset=_HEADER.size)
    span = [entries["partition"].min(), entries["partition"].max()]
    described = np.unique(entries["table"]).tolist(), span, entries["records"].sum(dtype=np.int64)
    if described != (file.tables, file.partitions, file.records):
        raise DamageError(file.name, "its directory does not match its manifest")
    return entries


def _read_exactly(folder: Folder, file: RowFile, start: int, size: int) -> bytes:
    with missing_as_damage(file.name):
        content = folder.read(file.name, start, size)
    if len(content) != size:
        raise DamageError(file.name, "it ends early")
    return content
