"""Tells when a data file has changed."""

import functools
import hashlib
import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

from ...filesystems import locate, open_file
from ...text.uris import is_uri
from ..read_errors import reading

WHOLE_BYTES, _END_BYTES = 4 * 2**20, 2**18
_CHUNK_BYTES = 8 * 2**20


def fingerprint(path: str) -> str:
    """Return a file's size and a hash of its content, which do not depend on its name or date.

    Of a large file, only both ends are hashed. The end holds Parquet's footer, with the size and statistics of each
    column chunk.
    """
    with reading(path), open_file(path) as file:
        size = file.size()
        spans = [(size, 0)] if size <= WHOLE_BYTES else [(_END_BYTES, 0), (_END_BYTES, size - _END_BYTES)]
        content = b"".join(file.read_at(*span) for span in spans) if size else b""
    return f"{size}-{hashlib.sha256(content).hexdigest()[:16]}"


def digest(path: str) -> str:
    """Return a hash of all of a file's content."""
    hashed = hashlib.sha256()
    with reading(path), open_file(path) as file:
        while chunk := file.read(_CHUNK_BYTES):
            hashed.update(chunk)
    return hashed.hexdigest()[:16]


def stamp(path: str) -> str:
    """Return a file's size and dates, or "" if it is gone. Any write changes them, and getting them takes no read."""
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
class FileSignature:
    """A record of a file at one moment, by which to tell whether it has changed.

    A new stamp may be due to a touch or a copy, so the hashes then decide.
    """

    stamp: str
    fingerprint: str = ""
    """The file's `fingerprint`. If this is empty, any new stamp counts as a change."""
    digest: str = ""

    @staticmethod
    def quick(path: str) -> "FileSignature":
        """Return the signature of a file that no checkpoint records.

        A remote file gets no fingerprint, since that would download a small file twice.
        """
        return FileSignature(stamp(path), "" if is_uri(path) else fingerprint(path))

    def matches(self, path: str) -> bool:
        """Return whether the file still exists and is unchanged."""
        now = stamp(path)
        return bool(now) and (now == self.stamp or _same_content(self, path, now))

    def has_hashes_of(
        self, path: str, stamp_now: str, fingerprint_of: Callable[[str], str], digest_of: Callable[[str], str]
    ) -> bool:
        """Return whether the file at `path`, which may be another file, has the recorded content.

        The caller gives the two hash functions, which it may cache. All of the file is read only if its stamp is new.
        """
        if not self.fingerprint or fingerprint_of(path) != self.fingerprint:
            return False
        return stamp_now == self.stamp or not self.digest or digest_of(path) == self.digest


@functools.lru_cache(maxsize=2**16)
def _same_content(signature: FileSignature, path: str, stamp_now: str) -> bool:
    """Return whether the file has the recorded content. It is read only once for each stamp that it has."""
    return signature.has_hashes_of(path, stamp_now, fingerprint, digest)
