"""Lists the files that a path, folder, glob or URI names, and tells when one has changed."""

import fnmatch
import glob
import hashlib
import lzma
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from urllib.parse import quote

import pyarrow as pa
from pyarrow import fs

from app.errors import InputError, TransientError
from app.filesystems import locate, open_file
from app.uris import is_uri, join

_WHOLE_BYTES, _END_BYTES = 4 * 2**20, 2**18


@contextmanager
def reading(path: str, kind: str = "") -> Iterator[None]:
    try:
        yield
    except (OSError, EOFError, UnicodeError, lzma.LZMAError, pa.ArrowException) as error:
        reason = str(error).rpartition("': ")[2].strip().rstrip(".")
        if is_uri(path) and any(
            word in reason for word in ("NETWORK_CONNECTION", "UNAVAILABLE", "SLOW_DOWN", "TIMEOUT")
        ):
            raise TransientError(f"Cannot reach {path}: {reason}. Check the network and the server.") from None
        raise InputError(
            f"Cannot read {path}{kind and f' as {kind}'}: {reason}. Replace the file, or leave it out with a glob."
        ) from None


def list_files(key: str, locations: Sequence[str]) -> list[str]:
    """In name order. Empty files, checksums and names that start with "." or "_" are skipped unless given."""
    paths = set()
    for location in locations:
        with reading(location):
            found = [path for match in _matches(location) for path in _files_under(match)]
        if not found:
            raise InputError(f"{key}: there are no files at {location}. Check the path.")
        paths.update(found)
    return sorted(paths)


def _matches(location: str) -> list[str]:
    filesystem, path = locate(location)
    if filesystem.get_file_info(path).type != fs.FileType.NotFound:
        return [location]
    if not is_uri(location):
        matches = glob.glob(location, recursive=True)
        return [x for x in matches if not _is_hidden(os.path.basename(x)) and (os.path.isdir(x) or os.path.getsize(x))]
    base, mark, options = location.partition("?")
    parts = base.split("/")
    first = next((i for i, part in enumerate(parts) if i > 2 and glob.has_magic(part)), None)
    if first is None:
        return []
    folder = "/".join(parts[:first]) + mark + options
    return [join(folder, quote(name)) for name in _names_under(folder) if _fits(name.split("/"), parts[first:])]


def _fits(names: list[str], patterns: list[str]) -> bool:
    """Whether a file is, or lies in, something that the glob matches."""
    if not patterns or not names:
        return not patterns
    if patterns[0] == "**":
        return _fits(names, patterns[1:]) or _fits(names[1:], patterns)
    return fnmatch.fnmatchcase(names[0], patterns[0]) and _fits(names[1:], patterns[1:])


def _files_under(location: str) -> list[str]:
    filesystem, path = locate(location)
    if filesystem.get_file_info(path).is_file:
        return [location]
    return [join(location, quote(name) if is_uri(location) else name) for name in _names_under(location)]


def _names_under(folder: str) -> list[str]:
    filesystem, path = locate(folder)
    found = filesystem.get_file_info(fs.FileSelector(path, allow_not_found=True, recursive=True))
    names = [info.path[len(path) :].lstrip("/") for info in found if info.is_file and info.size]
    return [name for name in names if not any(map(_is_hidden, name.split("/")))]


def _is_hidden(name: str) -> bool:
    return name.startswith((".", "_")) or name.endswith(".crc")


def fingerprint(path: str) -> str:
    """Follows a file's content, not its name or date. Of a large file it covers the size and both ends.

    The end holds Parquet's footer, with the size and statistics of each column chunk.
    """
    with reading(path), open_file(path) as file:
        size = file.size()
        spans = [(size, 0)] if size <= _WHOLE_BYTES else [(_END_BYTES, 0), (_END_BYTES, size - _END_BYTES)]
        content = b"".join(file.read_at(*span) for span in spans) if size else b""
    return f"{size}-{hashlib.sha256(content).hexdigest()[:16]}"
