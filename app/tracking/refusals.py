"""Gets a batch to MLflow although it refuses some of it. A batch is taken or refused as a whole."""

import logging
import math
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

from ..text.uris import without_credentials

_TRIES, _MOST_IN_A_ROW, _MOST_WARNINGS = 3, 3, 10

log = logging.getLogger(__name__)


class Refusals:
    """Splits a refused batch until only the items at fault are lost, and warns of those.

    It tells a refusal from an outage by `probe`, a write that a working server takes. A status code cannot tell: a
    proxy or a database may answer one bad value with anything from 400 to 500.
    """

    def __init__(self, probe: Callable[[], None]) -> None:
        self._probe = probe
        self._in_a_row = Counter[tuple[str, bool]]()
        self._warned: set[str] = set()

    def send(self, items: Sequence[Any], request: Callable[[Sequence[Any]], None]) -> None:
        """Send MLflow's metrics, params or tags in order, less those that are refused. Raises in an outage."""
        items = [item for item in items if self._in_a_row[_kind_of(item)] < _MOST_IN_A_ROW]
        if not items:
            return
        for _ in range(_TRIES if len(items) == 1 else 1):
            try:
                request(items)
            except Exception as error:
                refusal = error
                self._probe()
            else:
                for item in items:
                    self._in_a_row.pop(_kind_of(item), None)
                return
        if len(items) > 1:
            self.send(items[: len(items) // 2], request)
            self.send(items[len(items) // 2 :], request)
        else:
            self._lose(items[0], refusal)

    def _lose(self, item: Any, refusal: Exception) -> None:
        self._in_a_row[_kind_of(item)] += 1
        name = _name_of(item)
        if name not in self._warned and len(self._warned) < _MOST_WARNINGS:
            self._warned.add(name)
            reason = without_credentials(" ".join(str(refusal).split()))[:400].rstrip(".")
            last = " Further refusals are not shown." if len(self._warned) == _MOST_WARNINGS else ""
            log.warning("MLflow refuses the %s, which is left out: %s.%s", name, reason, last)


def _name_of(item: Any) -> str:
    return f"{type(item).__name__.removeprefix('Run').lower()} {item.key!r}"


def _kind_of(item: Any) -> tuple[str, bool]:
    """Return the key under which refusals are counted. A server that refuses a NaN may well take numbers."""
    return _name_of(item), isinstance(item.value, float) and not math.isfinite(item.value)
