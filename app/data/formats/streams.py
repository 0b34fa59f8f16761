"""A file's bytes and text, whatever its compression and encoding."""

import io
import lzma
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TextIO

import pyarrow as pa

from app.errors import InputError
from app.filesystems import open_file
from app.sizes import format_size
from app.text_encoding import FALLBACK, encoding_of

MAX_ROW_CHARACTERS = 2**24
CHUNK_CHARACTERS = 2**22
_CODECS = {b"\x1f\x8b": "gzip", b"BZh": "bz2", b"\x28\xb5\x2f\xfd": "zstd", b"\x04\x22\x4d\x18": "lz4"}


@contextmanager
def open_bytes(path: str) -> Iterator[io.BufferedReader]:
    with open_file(path) as file:
        magic, stream = file.read_at(6, 0), file
        file.seek(0)
        if codec := next((name for start, name in _CODECS.items() if magic.startswith(start)), None):
            stream = pa.CompressedInputStream(file, codec)
        source: Any = lzma.LZMAFile(file) if magic == b"\xfd7zXZ\0" else stream  # noqa: SIM115
        with io.BufferedReader(source, 2**20) as buffered:
            yield buffered


@contextmanager
def open_text(path: str) -> Iterator[TextIO]:
    """Every kind of line end becomes a newline."""
    with open_bytes(path) as stream:
        encoding = encoding_of(stream.peek(4))
        yield io.TextIOWrapper(stream, encoding, FALLBACK if encoding.startswith("utf-8") else "strict")


def read_line(stream: TextIO, path: str) -> str:
    if len(line := stream.readline(MAX_ROW_CHARACTERS + 1)) > MAX_ROW_CHARACTERS:
        raise InputError(f"{path} has a line of over {format_size(MAX_ROW_CHARACTERS)}. Put each row on its own line.")
    return line


def read_lines(stream: TextIO, path: str, share: float = 1) -> str:
    """A chunk of whole lines. It is empty at the end."""
    return stream.read(int(share * CHUNK_CHARACTERS)) + read_line(stream, path)
