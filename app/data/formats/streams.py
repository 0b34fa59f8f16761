"""A file's bytes and text, whatever its compression and encoding."""

import io
import logging
import lzma
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import pyarrow as pa

from ...errors import InputError
from ...filesystems import open_file
from ...text.encoding import TextReader
from ...text.sizes import format_size

MAX_ROW_CHARACTERS = 2**24
CHUNK_CHARACTERS = 2**22
_CODECS = {b"\x1f\x8b": "gzip", b"BZh": "bz2", b"\x28\xb5\x2f\xfd": "zstd", b"\x04\x22\x4d\x18": "lz4"}


@contextmanager
def open_bytes(path: str) -> Iterator[io.BufferedReader]:
    """Open a file as a stream of bytes, decompressed if its first bytes show a compression."""
    with open_file(path) as file:
        magic, stream = file.read_at(6, 0), file
        file.seek(0)
        if codec := next((name for start, name in _CODECS.items() if magic.startswith(start)), None):
            stream = pa.CompressedInputStream(file, codec)
        source: Any = lzma.LZMAFile(file) if magic == b"\xfd7zXZ\0" else stream  # noqa: SIM115
        with io.BufferedReader(source, 2**20) as buffered:
            yield buffered


class Lines:
    """A text file, read in whole lines. At its end, `line` and `chunk` return an empty string."""

    def __init__(self, path: str, stream: io.BufferedReader, encoding: str | None) -> None:
        self._path, self._reader = path, TextReader(stream, stream.peek(4)[:4], encoding)

    def line(self) -> str:
        return self.chunk(0)

    def chunk(self, size: int | None = None) -> str:
        """Return `size` characters, by default `CHUNK_CHARACTERS`, and the rest of their last line."""
        try:
            text = self._reader.read(CHUNK_CHARACTERS if size is None else size, MAX_ROW_CHARACTERS)
            is_cut = not text.endswith("\n") and self._reader.read(0, 1)
        except UnicodeDecodeError as error:
            raise InputError(
                f"{self._path} is not text in {error.encoding}: it has the bytes "
                f"{error.object[error.start : error.end][:8].hex(' ')}. Name its encoding, such as shift_jis, in "
                "data.encoding or with --encoding. If it is not text, leave it out with a glob."
            ) from None
        if is_cut:
            limit = format_size(MAX_ROW_CHARACTERS)
            raise InputError(f"{self._path} has a line of over {limit}. Put each row on its own line.")
        return text

    def warn_of_a_guess(self) -> None:
        """Log a warning if any text was taken for Windows-1252.

        Text in any one-byte encoding passes for that, so only a person can tell whether it is right.
        """
        if letters := self._reader.first_windows_1252:
            logging.getLogger(__name__).warning(
                "%s is not all UTF-8, and was read as Windows-1252, as in %r. If that looks wrong, set data.encoding.",
                self._path,
                letters[:40],
            )


@contextmanager
def open_lines(path: str, encoding: str | None, content: bytes | None = None) -> Iterator[Lines]:
    """Open a text file. With `content`, read that instead, and use `path` only in messages."""
    source: Any = open_bytes(path) if content is None else io.BufferedReader(io.BytesIO(content))
    with source as stream:
        yield Lines(path, stream, encoding)
