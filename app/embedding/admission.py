"""Counts the ids that have no row yet, until they have been seen often enough to get one."""

import numpy as np

from ..kernels.hashing import PARTITIONS, U64, mix, partition_of
from ..kernels.jit import kernel
from ..system.memory import lazy_zeros

_WAYS, _COUNT_BITS = 8, 10
_SAVED = np.dtype([("position", "<u4"), ("entry", "<u4")])


class Admission:
    """Counts how often each of a table's ids has been seen, and admits an id once that reaches `threshold`.

    An entry is 22 bits of its id's hash, then its count. Entries lie in sets of eight, and a full set forgets the id
    that was seen longest ago. Each set belongs to one partition, so it sees the same ids on whichever shard owns that
    partition.
    """

    def __init__(self, threshold: int, counters: int) -> None:
        self._threshold = threshold
        self._entries = lazy_zeros((PARTITIONS, max(counters // (PARTITIONS * _WAYS), 1), _WAYS), np.uint32)

    def admit(self, ids: np.ndarray, counts: np.ndarray) -> np.ndarray:
        """Count a step's distinct `ids`, which occur `counts` times. Return a mask of the ids that get a row now."""
        order, admitted = np.argsort(ids), np.empty(len(ids), bool)
        admitted[order] = _count(self._entries, ids[order], counts[order], self._threshold)
        return admitted

    def save(self) -> bytes:
        """Return the counters that are in use, as a checkpoint stores them."""
        saved = np.empty(len(positions := np.flatnonzero(self._entries)), _SAVED)
        saved["position"], saved["entry"] = positions, self._entries.reshape(-1)[positions]
        return saved.tobytes()

    def load(self, content: bytes, owned: np.ndarray) -> None:
        """Take over saved counters, of the partitions for which the mask `owned` is true."""
        saved = np.frombuffer(content, _SAVED)
        saved = saved[owned[saved["position"] // self._entries[0].size]]
        self._entries.reshape(-1)[saved["position"]] = saved["entry"]


@kernel
def _count(entries: np.ndarray, ids: np.ndarray, counts: np.ndarray, threshold: int) -> np.ndarray:
    admitted = np.empty(len(ids), np.bool_)
    for i in range(len(ids)):
        hashed = mix(U64(ids[i]))
        ways = entries[partition_of(ids[i]), (hashed >> U64(10) & U64(2**32 - 1)) % U64(entries.shape[1])]
        mark, total, at = np.int64(hashed >> U64(42)), counts[i], 0
        while at < _WAYS and (ways[at] == 0 or ways[at] >> _COUNT_BITS != mark):
            at += 1
        if at < _WAYS:
            total += ways[at] % 2**_COUNT_BITS
            for later in range(at, _WAYS):
                ways[later] = ways[later + 1] if later + 1 < _WAYS else 0
        admitted[i] = total >= threshold
        if not admitted[i]:
            for later in range(_WAYS - 1, 0, -1):
                ways[later] = ways[later - 1]
            ways[0] = mark << _COUNT_BITS | total
    return admitted
