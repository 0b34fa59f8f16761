"""Tells when a data file has changed."""

import hashlib

from app.data.read_errors import reading
from app.filesystems import open_file

_WHOLE_BYTES, _END_BYTES = 4 * 2**20, 2**18


def fingerprint(path: str) -> str:
    """Follows a file's content, not its name or date. Of a large file it covers the size and both ends.

    The end holds Parquet's footer, with the size and statistics of each column chunk.
    """
    with reading(path), open_file(path) as file:
        size = file.size()
        spans = [(size, 0)] if size <= _WHOLE_BYTES else [(_END_BYTES, 0), (_END_BYTES, size - _END_BYTES)]
        content = b"".join(file.read_at(*span) for span in spans) if size else b""
    return f"{size}-{hashlib.sha256(content).hexdigest()[:16]}"
