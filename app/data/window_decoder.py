"""Decodes a rank's pieces of each window, on several threads."""

import itertools
import threading
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch

from ..errors import EmbankError
from ..kernels.parallel import in_parallel
from .batch import Batch
from .decoding.decoder import Decoder
from .order import Piece, Window
from .reading.files import PIECE_ROWS, GroupReader
from .reading.groups import RowGroup
from .records import Records
from .window_buffers import WindowBuffer

_MOST_THREADS = 6  # About a sixth of decoding holds the GIL.


@dataclass(frozen=True)
class DecodedWindow:
    """A window, of which this rank holds the pieces that it decoded."""

    batch: Batch
    rows: np.ndarray
    """For each of the window's samples, its row in `batch`, or -1 if another rank holds it."""


class _OpenGroup:
    """Hands out a row group's rows in the amounts that windows ask for."""

    def __init__(self, reader: GroupReader, group: RowGroup, start: int) -> None:
        self._pieces, self._to_skip = reader.pieces(group), start
        self._left = Records(group.path, np.empty(0, np.int64), {})

    def take(self, rows: int) -> Iterator[Records]:
        """Yield the group's next `rows` rows, in one or more parts."""
        skipped, self._to_skip = self._to_skip, 0
        deque(self._take(skipped), maxlen=0)
        yield from self._take(rows)

    def _take(self, rows: int) -> Iterator[Records]:
        while rows:
            self._left = self._left or next(self._pieces)
            taken, self._left = self._left.slice(0, rows), self._left.slice(rows)
            yield taken
            rows -= len(taken)


class _Stream:
    """A piece's records. Threads take turns to read them, and each decodes what it has read."""

    def __init__(self, records: Iterator[Records], position: int) -> None:
        self._records, self._position, self._lock = records, position, threading.Lock()

    def decode_into(self, buffer: WindowBuffer, rows: np.ndarray, decoder: Decoder) -> tuple[int, EmbankError] | None:
        """Decode until no records are left, and note each sample's row. Return any error, with its position."""
        try:
            while True:
                with self._lock:
                    position = self._position
                    if (records := next(self._records, None)) is None:
                        return None
                    self._position += len(records)
                added = buffer.add(decoder.decode(records))
                rows[position : position + len(records)] = np.arange(added.start, added.stop)
        except EmbankError as error:
            return position, error


class WindowDecoder:
    """Decodes windows in order. Each result is valid until the next but one is begun."""

    def __init__(self, decoder: Decoder, rank: int, trainers: int) -> None:
        self._decoder, self._rank, self._trainers = decoder, rank, trainers
        self._files = GroupReader(decoder.columns)
        self._buffers = itertools.cycle([WindowBuffer(decoder.empty()) for _ in range(2)])
        self._open: dict[int, _OpenGroup] = {}

    def decode(self, window: Window, trained: int) -> DecodedWindow:
        """Return the window without its first `trained` samples. Of several errors, raise the first in the files."""
        (buffer := next(self._buffers)).clear()
        rows, positions = np.full(window.samples, -1), itertools.accumulate((x.rows for x in window.pieces), initial=0)
        mine = [x for x in zip(window.pieces, positions, strict=False) if x[0].turn % self._trainers == self._rank]
        streams = [_Stream(self._records(piece), position) for piece, position in mine]
        # A thread begins a piece of its own while there is one, and then helps with those that others have begun.
        tasks, errors = iter([*streams, *streams[::-1] * _MOST_THREADS]), []

        def work() -> None:
            for stream in tasks:
                if error := stream.decode_into(buffer, rows, self._decoder):
                    errors.append(error)

        worthwhile = max(1, sum(piece.rows for piece, _ in mine) // PIECE_ROWS)
        in_parallel([work] * min(torch.get_num_threads(), _MOST_THREADS, worthwhile))
        if errors:
            raise min(errors, key=lambda error: error[0])[1]
        return DecodedWindow(buffer.batch(), rows[window.order()[trained:]])

    def _records(self, piece: Piece) -> Iterator[Records]:
        group = self._open.pop(piece.turn, None) or _OpenGroup(self._files, piece.group, piece.start)
        if piece.start + piece.rows < piece.group.rows:
            self._open[piece.turn] = group
        yield from group.take(piece.rows)
