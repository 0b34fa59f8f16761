"""Writes checkpoints behind training: each shard its changed rows, then the first rank the manifest."""

import dataclasses
import hashlib
import time
import uuid
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

import numpy as np

from ..config import Config
from ..config.convert import public_tree
from ..distributed.process_group import ProcessGroup
from ..embedding.shard import Shard
from ..embedding.snapshot import Snapshot
from ..errors import StorageError
from ..storage.layout import UNTRAINED
from ..system.background import in_background
from ..system.memory import lazy_zeros
from .archive import Archive, Attempt
from .data_files import DataFile
from .manifest import Ancestry, CounterFile, History, Layer, Manifest, RowFile, WholeFile
from .mirror import Mirror
from .rowfile import encode_rows

_FILE_BYTES = 64 * 2**20
_MAX_LAYERS = 32
_KEPT_ATTEMPTS = 4096


@dataclass(frozen=True)
class Lineage:
    """What all of an attempt's manifests share."""

    attempt: Attempt
    settings: dict[str, Any]
    data: list[DataFile]
    config: Config
    descent: Ancestry
    """Up to the attempt's start."""
    name: str = dataclasses.field(default_factory=lambda: uuid.uuid4().hex[:16])

    def descent_at(self, step: int) -> Ancestry:
        before = self.descent
        lifetimes = {name: table.expire_after_steps or step + 1 for name, table in self.config.tables.items()}
        expired = {name: max(step - steps, before.expired.get(name, UNTRAINED)) for name, steps in lifetimes.items()}
        return dataclasses.replace(
            before,
            attempts=[*before.attempts[-_KEPT_ATTEMPTS:], (self.name, step)],
            expired={name: through for name, through in expired.items() if through > UNTRAINED},
        )


def layers_to_keep(last: Manifest | None) -> list[Layer]:
    """The next checkpoint is these layers, and one more with every row that has changed since them."""
    if last is None:
        return []
    sizes = [layer.records for layer in last.layers]
    if sum(sizes) > 2 * sum(table["rows"] for table in last.history.tables.values()):
        return []  # Mostly dead.
    if len(sizes) < _MAX_LAYERS:
        return last.layers
    # Merge the small, recent layers, and leave those that outweigh all that came after them.
    most = _MAX_LAYERS // 2
    first_merged = next((i for i in range(most) if sizes[i] <= sum(sizes[i + 1 :])), most)
    return last.layers[:first_merged]


class Saver:
    """One save runs at a time. Every rank calls `start` at the same steps."""

    def __init__(
        self,
        archive: Archive,
        lineage: Lineage,
        last: Manifest | None,
        process_group: ProcessGroup,
        mirror: Mirror | None,
        on_commit: Callable[[Manifest, float], None],
    ) -> None:
        self.last = last
        self._archive, self._lineage, self._process_group = archive, lineage, process_group
        self._mirror, self._on_commit = mirror, on_commit
        self._saving: Future[None] | None = None

    def is_busy(self) -> bool:
        """Raises what a finished save raised."""
        if self._saving is not None and self._saving.done():
            self.wait()
        return self._saving is not None

    def wait(self) -> None:
        if self._saving is not None:
            self._saving.result()
            self._saving = None

    def start(self, history: History, shard: Shard, dense: bytes) -> None:
        """Returns once the shard may change again. Only the first rank's `dense` is used."""
        self.wait()
        began = time.perf_counter()
        kept = layers_to_keep(self.last)
        snapshots = shard.snapshot(since=kept[-1].step if kept else UNTRAINED)
        counters = {table: admission.save() for table, admission in shard.admissions.items()}
        self._saving = in_background(lambda: self._save(history, kept, snapshots, dense, counters, began), "checkpoint")

    def go_back(self, step: int, evaluations: list[dict[str, Any]]) -> History:
        """A collective. Makes the checkpoint of this step the newest, and returns its history."""
        self.wait()
        history = None
        if self._process_group.rank == 0:
            manifest = self._archive.at_step(step)
            history = dataclasses.replace(manifest.history, evaluations=evaluations)
            manifest = dataclasses.replace(manifest, attempt=self._lineage.attempt.number, history=history)
            self._archive.commit(manifest, self._lineage.config.checkpoint.keep)
        return History(**self._process_group.all_gather_object(history and dataclasses.asdict(history))[0])

    def _save(
        self,
        history: History,
        kept: list[Layer],
        snapshots: list[Snapshot],
        dense: bytes,
        counters: dict[int, bytes],
        began: float,
    ) -> None:
        lineage, config = self._lineage, self._lineage.config
        prefix = f"files/{lineage.attempt.number:06d}-step-{history.step:010d}"
        own = f"{prefix}-rank-{self._process_group.rank}"
        dense_file = WholeFile(f"{prefix}-dense.safetensors", *_size_and_hash(dense))
        written: list[RowFile] = []
        try:
            self._write_rows(snapshots, own, written)
            counted = [self._write_counters(own, number, content) for number, content in counters.items()]
            if self._process_group.rank == 0:
                self._archive.folder.write(dense_file.name, dense)
        except StorageError:
            self._give_space_back(written)
            raise
        shares = self._process_group.all_gather_object(
            [list(map(dataclasses.asdict, files)) for files in (written, counted)]
        )
        manifest = Manifest(
            run=lineage.attempt.run,
            attempt=lineage.attempt.number,
            time=datetime.now(UTC).isoformat(timespec="seconds"),
            settings=lineage.settings,
            data=lineage.data,
            history=history,
            dense=dense_file,
            layers=[*kept, Layer(history.step, [RowFile(**file) for files, _ in shares for file in files])],
            config=public_tree(config),
            fitted=config.fitted,
            descent=lineage.descent_at(history.step),
            counters=[CounterFile(**file) for _, files in shares for file in files],
        )
        if self._process_group.rank == 0:
            self._archive.commit(manifest, config.checkpoint.keep)
        self._process_group.all_gather_object(None)  # No rank goes on to the next save before this one is committed.
        if self._mirror:
            self._mirror.keep_only(manifest)
        self.last = manifest
        self._on_commit(manifest, time.perf_counter() - began)

    def _write_rows(self, snapshots: list[Snapshot], prefix: str, written: list[RowFile]) -> None:
        folder = self._archive.folder
        scratch = lazy_zeros((2 * _FILE_BYTES,), np.uint8)
        with ExitStack() as stack:
            for snapshot in [stack.enter_context(closing(snapshot)) for snapshot in snapshots]:
                for records in _gathered(snapshot.records()):
                    file, content = encode_rows(f"{prefix}-{len(written)}.rows", records, snapshot.layout, scratch)
                    folder.write(file.name, content)
                    written.append(file)
                    if self._mirror:
                        self._mirror.add(folder, file.name, content)

    def _write_counters(self, prefix: str, number: int, content: bytes) -> CounterFile:
        table_name, table = list(self._lineage.config.tables.items())[number]
        name = f"{prefix}-table-{number}.counters"
        self._archive.folder.write(name, content)
        return CounterFile(name, *_size_and_hash(content), table_name, table.admit_counters)

    def _give_space_back(self, written: list[RowFile]) -> None:
        """A local save may have failed because it filled the disk."""
        if not self._archive.folder.remote:
            with suppress(StorageError):
                for file in written:
                    self._archive.folder.delete(file.name)


def _size_and_hash(content: bytes) -> tuple[int, str]:
    return len(content), hashlib.sha256(content).hexdigest()


def _gathered(chunks: Iterator[np.ndarray]) -> Iterator[np.ndarray]:
    """Joins chunks of records into files' worth, each valid until the next. Fresh memory costs more than the copy."""
    buffer, used = lazy_zeros((2 * _FILE_BYTES,), np.uint8), 0
    for chunk in chunks:
        buffer[used : used + chunk.nbytes] = chunk.view(np.uint8)
        used += chunk.nbytes
        if used >= _FILE_BYTES:
            yield buffer[:used].view(chunk.dtype)
            used = 0
    if used:
        yield buffer[:used].view(chunk.dtype)
