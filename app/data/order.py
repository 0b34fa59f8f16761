"""The order of samples: a function of the files, the seed and the epoch, never of the workers."""

import heapq
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from ..kernels.hashing import derive_seed, permutation
from .reading.groups import RowGroup


@dataclass(frozen=True)
class Piece:
    """`rows` rows of a row group, from its row `start`."""

    group: RowGroup
    turn: int
    """The group's place in the epoch. Rank `turn % trainers` decodes all of it."""
    start: int
    rows: int


@dataclass(frozen=True)
class Window:
    """A shuffle buffer: the pieces of row groups whose samples are mixed together. Without a seed, none move."""

    pieces: list[Piece]
    seed: int | None

    @property
    def samples(self) -> int:
        return sum(piece.rows for piece in self.pieces)

    def order(self) -> np.ndarray:
        """Return the order of the window's samples, as positions in the pieces laid end to end."""
        return np.arange(self.samples) if self.seed is None else permutation(self.samples, self.seed)


def windows(groups: Sequence[RowGroup], size: int, streams: int, shuffle_seed: int | None) -> Iterator[Window]:
    """Yield one epoch's windows, of up to `size` samples each.

    Shuffled row groups are dealt into `streams`, and each window mixes a stretch of every stream. Without a
    `shuffle_seed`, the samples keep the order of the files.
    """
    if shuffle_seed is None:
        streams = 1
    else:
        groups = [groups[i] for i in permutation(len(groups), shuffle_seed)]
    streams = min(streams, len(groups), size)
    queues: list[deque[tuple[int, int]]] = [deque() for _ in range(streams)]  # (turn, rows left)
    shortest = [(0, stream) for stream in range(streams)]
    for turn, group in enumerate(groups):
        rows, stream = shortest[0]
        queues[stream].append((turn, group.rows))
        heapq.heapreplace(shortest, (rows + group.rows, stream))

    number = 0
    while queues := [queue for queue in queues if queue]:
        pieces = [piece for queue in queues for piece in _draw(queue, groups, size // len(queues))]
        yield Window(pieces, None if shuffle_seed is None else derive_seed(shuffle_seed, "window", number))
        number += 1


def _draw(queue: deque[tuple[int, int]], groups: Sequence[RowGroup], wanted: int) -> Iterator[Piece]:
    while queue and wanted:
        turn, left = queue.popleft()
        rows = min(left, wanted)
        if rows < left:
            queue.appendleft((turn, left - rows))
        wanted -= rows
        yield Piece(groups[turn], turn, groups[turn].rows - left, rows)


@dataclass(frozen=True)
class MicroBatchLayout:
    """How a step's samples divide into micro-batches, which are dealt to ranks in turn.

    The argument `micro_batch` counts within a rank. All ranks' micro-batches of one number run together, and make up a
    contiguous range of the step's samples.
    """

    sizes: np.ndarray  # [micro-batches, ranks]

    @staticmethod
    def of(samples: int, micro_batches: int, trainers: int, shard_actors: int = 0) -> "MicroBatchLayout":
        """Divide a step's samples evenly into `micro_batches` in all. Shard actors get no samples."""
        sizes = samples // micro_batches + (np.arange(micro_batches) < samples % micro_batches)
        return MicroBatchLayout._dealt(sizes, trainers, shard_actors)

    @staticmethod
    def of_size(samples: int, size: int, trainers: int, shard_actors: int = 0) -> "MicroBatchLayout":
        """Cut a step's samples into micro-batches of `size`, the last of which may be short."""
        return MicroBatchLayout._dealt(np.minimum(samples - np.arange(0, samples, size), size), trainers, shard_actors)

    @staticmethod
    def _dealt(sizes: np.ndarray, trainers: int, shard_actors: int) -> "MicroBatchLayout":
        rounds = np.pad(np.pad(sizes, (0, -len(sizes) % trainers)).reshape(-1, trainers), [(0, 0), (0, shard_actors)])
        return MicroBatchLayout(rounds[rounds.any(axis=1)])

    @property
    def samples(self) -> int:
        return int(self.sizes.sum())

    @property
    def num_micro_batches(self) -> int:
        """How many micro-batches each rank runs. Some of a rank's may be empty."""
        return len(self.sizes)

    def rank_of_samples(self) -> np.ndarray:
        """Return the rank that trains on each of the step's samples: [samples]."""
        return np.repeat(np.arange(self.sizes.size) % self.sizes.shape[1], self.sizes.ravel())

    def range_in_step(self, micro_batch: int) -> tuple[int, int]:
        """Return the start and stop, among the step's samples, of all ranks' micro-batches of this number."""
        return int(self.sizes[:micro_batch].sum()), int(self.sizes[: micro_batch + 1].sum())

    def range_in_local_batch(self, micro_batch: int, rank: int) -> tuple[int, int]:
        """Return the start and stop of a rank's micro-batch among that rank's own samples."""
        return int(self.sizes[:micro_batch, rank].sum()), int(self.sizes[: micro_batch + 1, rank].sum())
