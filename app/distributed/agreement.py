"""Makes a failure on one rank a failure on all, so that none is left waiting for it."""

from collections.abc import Callable
from typing import Any

from ..errors import EmbankError, InputError, StorageError, TransientError
from .process_group import ProcessGroup

_KINDS = {kind.__name__: kind for kind in (InputError, StorageError, TransientError)}


def on_every_rank(process_group: ProcessGroup, purpose: str, work: Callable[[], Any]) -> list[Any]:
    """Call `work`, and return every rank's result, which must be a small JSON value. It is a collective.

    If `work` raises an EmbankError on any rank, all raise it. They also raise if they are here for different reasons:
    `purpose` says what this rank is doing, as in "is saving".
    """
    if process_group.size == 1:
        return [work()]
    try:
        result, failure = work(), None
    except EmbankError as error:
        result, failure = None, (type(error).__name__, str(error))
    purposes, results, failures = zip(*process_group.all_gather_object([purpose, result, failure]), strict=True)
    for rank, failure in enumerate(failures):
        if failure:
            raise _KINDS.get(failure[0], EmbankError)(f"On rank {rank}: {failure[1]}")
    for rank, other in enumerate(purposes):
        if other != purposes[0]:
            raise InputError(
                f"Rank 0 {purposes[0]}, while rank {rank} {other}. Every rank must make the same calls on the tables, "
                "in the same order. One that has no samples left passes empty batches."
            )
    return list(results)
