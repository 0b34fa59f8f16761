"""Reads a rank's share of each step. One rank decodes a row group, and an all-to-all deals its samples."""

from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from app.background import Background
from app.collectives import Channel
from app.config import Config
from app.data.batch import Batch
from app.data.decode import Decoder
from app.data.files import GroupReader, RowGroup
from app.data.order import Cut, Piece, Window, windows
from app.hashing import derive_seed

_DECODE_ROWS = 4096


@dataclass(frozen=True)
class Share:
    """This rank's micro-batches of one step, end to end."""

    step: int
    """Counts from 1."""
    cut: Cut
    batch: Batch


@dataclass(frozen=True)
class _Decoded:
    """A window, of which this rank holds the pieces that it decoded."""

    batch: Batch
    rows: np.ndarray
    """For each of the window's samples, its row in `batch`, or -1 if another rank holds it."""


class _OpenGroup:
    """Hands out a row group's rows in the amounts that windows ask for."""

    def __init__(self, reader: GroupReader, group: RowGroup) -> None:
        self._pieces = reader.pieces(group, _DECODE_ROWS)
        self._first_row, self._left = 0, pa.record_batch({})

    def take(self, rows: int) -> Iterator[tuple[int, pa.RecordBatch]]:
        while rows:
            if not self._left.num_rows:
                self._first_row, self._left = next(self._pieces)
            taken, self._left = self._left.slice(0, rows), self._left.slice(min(rows, self._left.num_rows))
            yield self._first_row, taken
            self._first_row += taken.num_rows
            rows -= taken.num_rows


class Reader:
    def __init__(self, config: Config, groups: Sequence[RowGroup], channel: Channel, *, training: bool) -> None:
        self._config, self._groups, self._channel = config, groups, channel
        self._decoder = Decoder(config)
        self._files = GroupReader(self._decoder.columns)
        self._open: dict[int, _OpenGroup] = {}
        self._shuffle = training and config.data.shuffle
        self._epoch_samples = sum(group.rows for group in groups)
        self._epoch_steps = -(-self._epoch_samples // config.train.batch_size)
        self.steps = self._epoch_steps
        if training:
            self.steps *= config.train.epochs
            self.steps = min(self.steps, config.train.max_steps or self.steps)

    def _size_of(self, step: int) -> int:
        """An epoch's last step may be short."""
        size = self._config.train.batch_size
        return min(size, self._epoch_samples - (step - 1) % self._epoch_steps * size)

    def __iter__(self) -> Iterator[Share]:
        with closing(Background(map(self._decode, self._windows()), ahead=1, name="decode")) as decoded:
            window, at = _Decoded(self._decoder.empty(), np.empty(0, np.int64)), 0
            for step in range(1, self.steps + 1):
                size, filled = self._size_of(step), 0
                parts, positions = [], []
                while filled < size:
                    if at == len(window.rows):
                        window, at = next(decoded), 0
                    rows = window.rows[at : at + size - filled]
                    held = np.flatnonzero(rows >= 0)
                    parts.append(window.batch.take(rows[held]))
                    positions.append(filled + held)
                    at, filled = at + len(rows), filled + len(rows)
                cut = Cut.of(size, self._config.micro_batches, self._channel.size)
                yield Share(step, cut, self._deal(Batch.concat(parts), np.concatenate(positions), cut))

    def _windows(self) -> Iterator[Window]:
        """Only the windows that the run's steps reach."""
        data = self._config.data
        epochs, steps = divmod(self.steps, self._epoch_steps)
        left = epochs * self._epoch_samples + steps * self._config.train.batch_size
        for epoch in range(epochs + 1):
            seed = derive_seed(self._config.run.seed, "epoch", epoch) if self._shuffle else None
            for window in windows(self._groups, data.window, data.shuffle_streams, seed):
                if left <= 0:
                    return
                left -= len(window.order)
                yield window

    def _decode(self, window: Window) -> _Decoded:
        mine = [piece.turn % self._channel.size == self._channel.rank for piece in window.pieces]
        parts = [part for piece, held in zip(window.pieces, mine, strict=True) if held for part in self._read(piece)]
        held = np.repeat(mine, [piece.rows for piece in window.pieces])
        rows = np.where(held, np.cumsum(held) - 1, -1)
        return _Decoded(Batch.concat(parts or [self._decoder.empty()]), rows[window.order])

    def _read(self, piece: Piece) -> Iterator[Batch]:
        if piece.turn not in self._open:
            self._open[piece.turn] = _OpenGroup(self._files, piece.group)
        for first_row, records in self._open[piece.turn].take(piece.rows):
            yield self._decoder.decode(records, piece.group.path, first_row)
        if piece.last:
            del self._open[piece.turn]

    def _deal(self, held: Batch, positions: np.ndarray, cut: Cut) -> Batch:
        """Sends the samples at these positions of the step to the ranks that train on them."""
        if self._channel.size == 1:
            return held
        ranks = cut.rank_of_samples()[positions]
        picks = [np.flatnonzero(ranks == rank) for rank in range(self._channel.size)]
        received = self._channel.swap_arrays([[positions[pick], *held.take(pick).arrays()] for pick in picks])
        batch = Batch.concat([held.from_arrays(arrays[1:]) for arrays in received])
        return batch.take(np.argsort(np.concatenate([arrays[0] for arrays in received])))
