"""A checkpoint's rows: records in order of table and partition, behind a directory of where each lies."""

import struct
import zlib
from collections.abc import Callable, Iterator

import numpy as np

from app.checkpoint.folder import Folder
from app.checkpoint.manifest import VERSION, DamageError, RowFile, needing
from app.copying import bytes_of, copy_rows
from app.sharding.plan import PARTITIONS, partitions_of
from app.storage.layout import RowLayout
from app.storage.segment import checksums

_HEADER = struct.Struct("<8sIIII")  # magic, version, bytes in a record, entries, CRC-32 of the entries
_ENTRY = np.dtype([("partition", "<u2"), ("table", "<u2"), ("records", "<u4")])
_MAGIC = b"EMBANKCK"
_READ_BYTES = 16 * 2**20


def record_type(dim: int, state: int) -> np.dtype:
    """A checkpoint keeps the state in the row, whether or not the run offloads it."""
    return RowLayout(dim, state, offloaded=True).record


def encode_rows(
    name: str, records: np.ndarray, layout: RowLayout, scratch: np.ndarray
) -> tuple[RowFile, list[bytes | memoryview]]:
    """The file's entry for the manifest, and its content, which lies in the bytes of `scratch`."""
    partitions = partitions_of(records["id"])
    keys = records["table"].astype(np.int64) * PARTITIONS + partitions
    distinct, counts = np.unique(keys, return_counts=True)
    entries = np.empty(len(distinct), _ENTRY)
    entries["table"], entries["partition"] = np.divmod(distinct, PARTITIONS)
    entries["records"] = counts
    header = _HEADER.pack(_MAGIC, VERSION, records.itemsize, len(entries), zlib.crc32(entries.tobytes()))
    ordered = scratch[: records.nbytes].reshape(len(records), -1)
    copy_rows(ordered, None, bytes_of(records), np.argsort(keys))
    size = len(header) + entries.nbytes + records.nbytes
    tables, span = np.unique(entries["table"]).tolist(), [int(partitions.min()), int(partitions.max())]
    file = RowFile(name, size, len(records), layout.dim, layout.state, tables, span)
    return file, [header + entries.tobytes(), ordered.data.cast("B")]


def read_rows(
    folder: Folder, file: RowFile, wanted: Callable[[np.ndarray, np.ndarray], np.ndarray] | None = None
) -> Iterator[np.ndarray]:
    """Checked records, a chunk at a time. `wanted` takes tables and partitions, and says which to read."""
    record = record_type(file.dim, file.state)
    first_record = file.bytes - file.records * record.itemsize
    head = _read_exactly(folder, file, 0, first_record)
    count = (first_record - _HEADER.size) // _ENTRY.itemsize
    if _HEADER.unpack_from(head) != (_MAGIC, VERSION, record.itemsize, count, zlib.crc32(head[_HEADER.size :])):
        raise DamageError(file.name, "its directory's checksum does not match")
    entries = np.frombuffer(head, _ENTRY, offset=_HEADER.size)
    chosen = np.ones(count, bool) if wanted is None else wanted(entries["table"], entries["partition"])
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
            yield records


def _read_exactly(folder: Folder, file: RowFile, start: int, size: int) -> bytes:
    with needing(file.name):
        content = folder.read(file.name, start, size)
    if len(content) != size:
        raise DamageError(file.name, "it ends early")
    return content
