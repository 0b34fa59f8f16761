"""Opens the `pyarrow.fs` file system that a path or URI names."""

import functools
from urllib.parse import unquote, urlsplit

import pyarrow as pa
from pyarrow import fs

from app.errors import InputError
from app.uris import is_uri

_LOCAL = fs.LocalFileSystem()


def locate(location: str) -> tuple[fs.FileSystem, str]:
    """The file system, and the path within it."""
    if not is_uri(location):
        return _LOCAL, location
    try:
        parts = urlsplit(location)
        filesystem, root = _connect(f"{parts.scheme}://{parts.netloc}/{parts.query and '?'}{parts.query}")
    except (pa.ArrowException, OSError, ValueError) as error:
        raise InputError(f"Cannot open {location}: {error}. Check the URI, or use a local path.") from None
    return filesystem, (root.rstrip("/") + unquote(parts.path)).rstrip("/")


@functools.cache
def _connect(root: str) -> tuple[fs.FileSystem, str]:
    """Connecting can take seconds, so every file of a bucket shares one client."""
    return fs.FileSystem.from_uri(root)


def open_file(location: str) -> pa.NativeFile:
    filesystem, path = locate(location)
    return filesystem.open_input_file(path)
