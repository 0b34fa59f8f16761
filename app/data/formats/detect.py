"""Tells a file's format from its first bytes, since Spark's and Criteo's files have no telling names."""

import re
from collections.abc import Sequence

from ...config.data import DataConfig
from ...errors import InputError
from ...filesystems import open_file
from ...text.uris import last_part
from ..read_errors import reading
from .delimited import Delimited
from .json_lines import JsonLines
from .source import Source
from .streams import open_bytes, open_lines
from .typed import ArrowFile, ArrowStream, Orc, Parquet

_HEAD_BYTES = 4096
_TYPED = (
    (rb"PAR1[\0-\x1f]", (".parquet", ".pq"), Parquet),
    (rb"ARROW1\0", (), ArrowFile),
    (rb"\xff\xff\xff\xff", (".arrow", ".arrows", ".feather", ".ipc"), ArrowStream),
    (rb"(?s)ORC.{0,60}[\0-\x08]", (".orc",), Orc),
)


def open_source(path: str, data: DataConfig, expected: Sequence[str]) -> Source:
    """Return the reader for a file's format. `expected` are column names that help to find a text file's header."""
    with reading(path), open_file(path) as file:
        magic = file.read(64)
    by_content = [kind for pattern, _, kind in _TYPED if re.match(pattern, magic)]
    by_name = [kind for _, endings, kind in _TYPED if last_part(path).lower().endswith(endings)]
    if kinds := by_content + by_name:
        return kinds[0](path, data)
    if magic.startswith(b"PK\x03\x04"):
        raise InputError(f"{path} is a zip archive or a workbook. Unpack it, or save it as CSV.")
    with reading(path, "text"):
        head = _first_text(path, data.encoding)
    if re.match(r"\[\s*\{", head):
        raise InputError(f"{path} is one JSON array. Save it as JSON Lines, with an object on each line.")
    return JsonLines(path, data) if head.startswith("{") else Delimited(path, data, expected)


def _first_text(path: str, encoding: str | None) -> str:
    """Return the text from the first letter on. Refuses a file that is not text."""
    with open_bytes(path) as stream:
        start = stream.read(_HEAD_BYTES)
    try:
        with open_lines(path, encoding) as lines:
            head = lines.chunk(_HEAD_BYTES)
    except InputError:
        if b"\0" not in start:
            raise
        head = "\0"
    if "\0" in head[:_HEAD_BYTES]:  # Not in `start`, since UTF-16 is full of zero bytes.
        raise InputError(
            f"{path} is not Parquet, Arrow IPC or ORC, and has zero bytes, which text does not. "
            "Convert it, or leave it out with a glob. If it is text, set data.encoding."
        )
    return head.lstrip()
