"""Writes a file so that it appears whole or not at all, on a disk or in a store."""

import ctypes
import functools
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import pyarrow as pa
from pyarrow import fs

from .local import make_synced_folder, sync_path
from .locations import locate

PARTIAL = ".partial"


@contextmanager
def writing(location: str, *, durable: bool = False, sole_writer: bool = False) -> Iterator[pa.NativeFile]:
    """Yield a stream whose bytes become the file when the block ends. After any exception, nothing has changed.

    The caller must not close the stream. A failure to write raises OSError.

    Args:
        location: A local path, whose parents are made, or a URI.
        durable: Whether a local file must survive a power cut.
        sole_writer: Whether no other process writes this file meanwhile. The unfinished file then always has the same
            name, so that it replaces the one that a killed process left.
    """
    filesystem, path = locate(location)
    partial = path + ("" if sole_writer else f".{uuid.uuid4().hex[:8]}") + PARTIAL
    if filesystem.type_name == "local":
        writer = _on_disk(Path(path), Path(partial), durable)
    elif filesystem.type_name in ("s3", "gcs"):
        writer = _published_by_closing(filesystem, path)
    else:
        writer = _under_another_name(filesystem, path, partial)
    with writer as stream:
        yield stream


@contextmanager
def _on_disk(path: Path, partial: Path, durable: bool) -> Iterator[pa.NativeFile]:
    """Write to the local file `partial`, and rename it to `path` at the end."""
    make_synced_folder(path.parent)
    try:
        with pa.OSFile(str(partial), "wb") as stream:
            yield stream
            if durable:
                os.fsync(stream.fileno())
        os.replace(partial, path)
    except BaseException:
        partial.unlink(missing_ok=True)
        raise
    if durable:
        sync_path(path.parent)


@contextmanager
def _published_by_closing(filesystem: fs.FileSystem, path: str) -> Iterator[pa.NativeFile]:
    """Write to a store that shows an object once its stream is closed.

    PyArrow cannot abort an upload, and closes a stream when it is freed, at the latest as Python exits. So the stream
    of a failed write is never freed, which leaves the store as a killed process would.
    """
    opened = list[pa.NativeFile]()
    try:
        # No Python code runs between opening the stream and keeping it, so Ctrl-C cannot drop it there.
        opened.extend(map(functools.partial(filesystem.open_output_stream, compression=None), [path]))
        yield opened[0]
        opened[0].flush()  # Ctrl-C while earlier parts are still on their way takes effect here, before `close`.
    except BaseException:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(opened))
        raise
    opened[0].close()


@contextmanager
def _under_another_name(filesystem: fs.FileSystem, path: str, partial: str) -> Iterator[pa.NativeFile]:
    """Write to a store that shows a file as soon as it is opened, as HDFS and Azure do."""
    try:
        with filesystem.open_output_stream(partial, compression=None) as stream:
            yield stream
        filesystem.move(partial, path)
    except BaseException:
        with suppress(OSError):
            filesystem.delete_file(partial)
        raise
