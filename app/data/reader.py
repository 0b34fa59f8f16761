"""Reads a rank's part of each step. One rank decodes a row group, and an all-to-all deals its samples."""

import itertools
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass

import numpy as np
import torch

from ..config import Config
from ..distributed.process_group import ProcessGroup
from ..kernels.hashing import derive_seed
from ..system.background import Background
from .batch import Batch
from .decoding.decoder import Decoder
from .order import MicroBatchLayout, Piece, Window, windows
from .reading.files import GroupReader
from .reading.groups import RowGroup
from .records import Records
from .window_buffers import WindowBuffers


@dataclass(frozen=True)
class LocalBatch:
    """This rank's micro-batches of one step, end to end."""

    step: int
    """Counts from 1."""
    layout: MicroBatchLayout
    batch: Batch
    weight: float
    """The total of the whole step's sample weights, or its samples."""


@dataclass(frozen=True)
class _Decoded:
    """A window, of which this rank holds the pieces that it decoded."""

    batch: Batch
    rows: np.ndarray
    """For each of the window's samples, its row in `batch`, or -1 if another rank holds it."""


class _OpenGroup:
    """Hands out a row group's rows in the amounts that windows ask for."""

    def __init__(self, reader: GroupReader, group: RowGroup, start: int) -> None:
        self._pieces = reader.pieces(group)
        self._left = Records(group.path, np.empty(0, np.int64), {})
        for _ in self.take(start):
            pass

    def take(self, rows: int) -> Iterator[Records]:
        """Yield the group's next `rows` rows, in one or more parts."""
        while rows:
            self._left = self._left or next(self._pieces)
            taken, self._left = self._left.slice(0, rows), self._left.slice(rows)
            yield taken
            rows -= len(taken)


class Reader:
    """The data loader: iterating yields this rank's `LocalBatch` for each step.

    Iterating is a collective over `process_group`, which no other thread may use meanwhile. A thread of the reader's
    own decodes one window ahead.
    """

    def __init__(
        self,
        config: Config,
        groups: Sequence[RowGroup],
        process_group: ProcessGroup,
        *,
        training: bool,
        done: int = 0,
        first: int = 0,
    ) -> None:
        """Number the steps from `first + 1`, and skip those up to the step `done`.

        Without `training`, there is one epoch, in the order of the files.
        """
        self._first, self._done = first, done - first
        self._trainers = process_group.size - config.cluster.shard_actors
        self._config, self._groups, self._process_group = config, groups, process_group
        self._decoder = Decoder(config, "train" if training else "eval")
        self._files = GroupReader(self._decoder.columns)
        self._buffers = WindowBuffers()
        self._open: dict[int, _OpenGroup] = {}
        self._shuffle = training and config.data.shuffle
        self._epoch_samples = sum(group.rows for group in groups)
        self._epoch_steps = -(-self._epoch_samples // config.train.batch_size)
        self.steps = config.train.steps(self._epoch_samples) if training else self._epoch_steps

    def _samples_in(self, steps: int) -> int:
        """Return how many samples the first `steps` steps hold. An epoch's last step may be short."""
        epochs, rest = divmod(steps, self._epoch_steps)
        return epochs * self._epoch_samples + rest * self._config.train.batch_size

    def __iter__(self) -> Iterator[LocalBatch]:
        with closing(Background(itertools.starmap(self._decode, self._windows()), ahead=1, name="decode")) as decoded:
            window, at = _Decoded(self._decoder.empty(), np.empty(0, np.int64)), 0
            for step in range(self._done + 1, self.steps + 1):
                size = self._samples_in(step) - self._samples_in(step - 1)
                parts, positions = [], []
                filled = 0
                while filled < size:
                    if at == len(window.rows):
                        window, at = next(decoded), 0
                    rows = window.rows[at : at + size - filled]
                    held = np.flatnonzero(rows >= 0)
                    parts.append(window.batch.take(rows[held]))
                    positions.append(filled + held)
                    at += len(rows)
                    filled += len(rows)
                layout = self._layout(size)
                batch = self._deal(Batch.concat(parts), np.concatenate(positions), layout)
                weight = self._total_weight(batch) if batch.weights.shape[1] else size
                yield LocalBatch(self._first + step, layout, batch, weight)

    def _layout(self, samples: int) -> MicroBatchLayout:
        ranks = self._trainers, self._config.cluster.shard_actors
        if size := self._config.train.micro_batch_size:
            return MicroBatchLayout.of_size(samples, size, *ranks)
        return MicroBatchLayout.of(samples, self._config.micro_batches, *ranks)

    def _total_weight(self, batch: Batch) -> float:
        return self._process_group.all_reduce(torch.tensor([batch.weights.sum(dtype=np.float64)])).item()

    def _windows(self) -> Iterator[tuple[Window, int]]:
        """Yield the windows that the remaining steps reach, each with how many of its samples are trained already."""
        data = self._config.data
        start, stop = self._samples_in(self._done), self._samples_in(self.steps)
        first_epoch = self._done // self._epoch_steps
        at = first_epoch * self._epoch_samples
        for epoch in itertools.count(first_epoch):
            seed = derive_seed(self._config.run.seed, "epoch", epoch) if self._shuffle else None
            for window in windows(self._groups, data.window, data.shuffle_streams, seed):
                if max(at, start) >= stop:
                    return
                if at + window.samples > start:
                    yield window, max(start - at, 0)
                at += window.samples

    def _decode(self, window: Window, trained: int) -> _Decoded:
        mine = [piece.turn % self._trainers == self._process_group.rank for piece in window.pieces]
        parts = (part for piece, held in zip(window.pieces, mine, strict=True) if held for part in self._read(piece))
        held = np.repeat(mine, [piece.rows for piece in window.pieces])
        rows = np.where(held, np.cumsum(held) - 1, -1)
        return _Decoded(self._buffers.concat(self._decoder.empty(), parts), rows[window.order()[trained:]])

    def _read(self, piece: Piece) -> Iterator[Batch]:
        if piece.turn not in self._open:
            self._open[piece.turn] = _OpenGroup(self._files, piece.group, piece.start)
        yield from map(self._decoder.decode, self._open[piece.turn].take(piece.rows))
        if piece.start + piece.rows == piece.group.rows:
            del self._open[piece.turn]

    def _deal(self, held: Batch, positions: np.ndarray, layout: MicroBatchLayout) -> Batch:
        """Send the samples at these positions of the step to the ranks that train on them. Return this rank's."""
        if self._process_group.size == 1:
            return held
        ranks = layout.rank_of_samples()[positions]
        picks = [np.flatnonzero(ranks == rank) for rank in range(self._process_group.size)]
        received = self._process_group.all_to_all_arrays(
            [[positions[pick], *held.take(pick).arrays()] for pick in picks]
        )
        batch = Batch.concat([held.from_arrays(arrays[1:]) for arrays in received])
        return batch.take(np.argsort(np.concatenate([arrays[0] for arrays in received])))
