"""Turns a failure to read a data file into an error that names it."""

import lzma
from collections.abc import Iterator
from contextlib import contextmanager

import pyarrow as pa

from ..errors import InputError
from ..filesystems.failures import cause_of, is_outage, is_refusal
from ..filesystems.locations import unreachable
from ..text.uris import is_uri


@contextmanager
def reading(path: str, kind: str = "") -> Iterator[None]:
    """Turn a failure to read in the block into an error that names `path`, and its format `kind` if given.

    A store's outage becomes a TransientError, and anything else an InputError.
    """
    try:
        yield
    except (OSError, EOFError, UnicodeError, lzma.LZMAError, pa.ArrowException) as error:
        if is_uri(path) and is_outage(error):
            raise unreachable(path, error) from None
        if is_uri(path) and is_refusal(error):
            raise InputError(f"Cannot read {path}: {cause_of(error)}. Check the credentials.") from None
        reason = str(error).rpartition("': ")[2].strip().rstrip(".")
        raise InputError(
            f"Cannot read {path}{kind and f' as {kind}'}: {reason}. Replace the file, or leave it out with a glob."
        ) from None
