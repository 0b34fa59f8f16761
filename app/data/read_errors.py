"""Turns a failure to read a data file into an error that names it."""

import lzma
from collections.abc import Iterator
from contextlib import contextmanager

import pyarrow as pa

from app.errors import InputError, TransientError
from app.uris import is_uri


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
