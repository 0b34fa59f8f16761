"""Failures that a user can act on. The command prints them without a traceback."""

import difflib
from collections.abc import Iterable


class EmbankError(Exception):
    """The run cannot go on, and the message says why."""

    exit_status = 1


class InputError(EmbankError):
    """The config or the data is wrong."""

    exit_status = 2


class ModelCodeError(InputError):
    """The user's model raised an exception before training, which is this one's `__cause__`."""


class StorageError(EmbankError):
    """The disk is full, fails, or returned something other than what was written."""


class TransientError(EmbankError):
    """Another rank or a server did not answer. Starting again from the last checkpoint may work."""


def suggest(word: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest known word, or nothing if none is near."""
    by_lower_case = {name.lower(): name for name in known}
    nearest = difflib.get_close_matches(word.lower(), by_lower_case, n=1, cutoff=0.5)
    return f" Did you mean {by_lower_case[nearest[0]]!r}?" if nearest else ""
