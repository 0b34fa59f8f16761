"""Tells when a data file has changed."""

import functools
import hashlib
import os
from contextlib import suppress
from dataclasses import dataclass

from ...filesystems import locate, open_file
from ...text.uris import is_uri
from ..read_errors import reading

WHOLE_BYTES, _END_BYTES = 4 * 2**20, 2**18
_CHUNK_BYTES = 8 * 2**20


def fingerprint(path: str) -> str:
    """Follows a file's content, not its name or date. Of a large file it covers the size and both ends.

    The end holds Parquet's footer, with the size and statistics of each column chunk.
    """
    with reading(path), open_file(path) as file:
        size = file.size()
        spans = [(size, 0)] if size <= WHOLE_BYTES else [(_END_BYTES, 0), (_END_BYTES, size - _END_BYTES)]
        content = b"".join(file.read_at(*span) for span in spans) if size else b""
    return f"{size}-{hashlib.sha256(content).hexdigest()[:16]}"


def digest(path: str) -> str:
    """Hashes all of a file."""
    hashed = hashlib.sha256()
    with reading(path), open_file(path) as file:
        while chunk := file.read(_CHUNK_BYTES):
            hashed.update(chunk)
    return hashed.hexdigest()[:16]


def stamp(path: str) -> str:
    """A file's size and dates, which any write changes and which take no read. Empty if the file is gone."""
    with reading(path):
        if is_uri(path):
            filesystem, inner = locate(path)
            info = filesystem.get_file_info(inner)
            return f"{info.size}-{info.mtime_ns}" if info.is_file else ""
        with suppress(FileNotFoundError):
            status = os.stat(path)
            return f"{status.st_size}-{status.st_mtime_ns}-{status.st_ctime_ns}"  # `cp -p` cannot set back ctime.
    return ""


@dataclass(frozen=True)
class Seal:
    """What a file was at one moment. A new stamp may be due to a touch or a copy, so the hashes then decide."""

    stamp: str
    fingerprint: str = ""
    """Without one, any new stamp counts as a change."""
    digest: str = ""

    @staticmethod
    def quick(path: str) -> "Seal":
        """Seals a file that no checkpoint records. Fingerprints of small remote files would download them twice."""
        return Seal(stamp(path), "" if is_uri(path) else fingerprint(path))

    def holds(self, path: str) -> bool:
        now = stamp(path)
        return bool(now) and (now == self.stamp or _same_content(self, path, now))


@functools.lru_cache(maxsize=2**16)
def _same_content(seal: Seal, path: str, stamp_now: str) -> bool:
    """Reads the file once for each stamp that it has."""
    if not seal.fingerprint or fingerprint(path) != seal.fingerprint:
        return False
    return not seal.digest or digest(path) == seal.digest
