"""Names the rank and the stage that hold training up."""

import os
import socket
from collections.abc import Sequence
from dataclasses import dataclass

from ..system.stopwatch import Position

_MOST_NAMED = 3


@dataclass(frozen=True)
class Heartbeat:
    rank: int
    host: str
    pid: int
    position: Position
    age: float = 0
    """Seconds since the rank sent it."""

    @staticmethod
    def of_this_process(rank: int, position: Position) -> "Heartbeat":
        return Heartbeat(rank, socket.gethostname(), os.getpid(), position)


class StallWatch:
    """Speaks once a stall has lasted `seconds`, and again each time that it has doubled."""

    def __init__(self, seconds: float) -> None:
        self._seconds = self._next = seconds

    def check(self, heartbeats: Sequence[Heartbeat]) -> str | None:
        lasted = max((max(one.age, one.position.seconds) for one in heartbeats), default=0)
        if lasted < self._seconds:
            self._next = self._seconds
        if lasted < self._next:
            return None
        self._next = 2 * lasted
        return f"Stalled for {lasted:.0f} s. {_blame(heartbeats, patience=lasted / 2)}"


def _blame(heartbeats: Sequence[Heartbeat], patience: float) -> str:
    """A rank that waits in a collective is not the cause, unless all do."""
    if silent := [one for one in heartbeats if one.age > patience]:
        return _name(silent, "does not answer, and was last in") + " Its process is frozen, or its machine is gone."
    stuck = [one for one in heartbeats if one.position.seconds > patience]
    if busy := [one for one in stuck if not one.position.waits_for_peers]:
        return _name(busy, "is in") + " The process's stack trace is in Ray's dashboard, or `py-spy dump`."
    if moving := [one for one in heartbeats if not one.position.waits_for_peers]:
        return _name(moving, "is still at work in")
    return _name(stuck, "waits for its peers in") + " No rank is at work, so check the network between them."


def _name(heartbeats: Sequence[Heartbeat], verb: str) -> str:
    named = [
        f"Rank {one.rank} (pid {one.pid} on {one.host}) {verb} the stage '{one.position.stage}'."
        for one in heartbeats[:_MOST_NAMED]
    ]
    more = len(heartbeats) - len(named)
    return " ".join(named + [f"So do {more} more."] * bool(more))
