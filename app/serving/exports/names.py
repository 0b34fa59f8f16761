"""Finds the strings behind hashed ids in the data, and keeps them on disk by the export file that needs them."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ...config import Config
from ...data.decoding.arrays import flatten, is_text, is_time
from ...data.decoding.decoder import Decoder
from ...data.decoding.ids import spelled, to_ids
from ...data.listing.discovery import list_files
from ...data.reading.files import GroupReader, open_files
from ...storage.index import Index
from .description import Table, files_of

_BUFFERED_BYTES = 2**26
_SCHEMA = pa.schema({"id": pa.int64(), "name": pa.string()})


class IdNames:
    """The strings behind a model's hashed ids. Making one scans all of `data`."""

    def __init__(self, config: Config, tables: Sequence[Table], data: Sequence[str], scratch: Path) -> None:
        self._folder = scratch
        self._bits = [table.bits for table in tables]
        self._seen = Index(0.8, 1.25)
        self._waiting: dict[int, list[pa.Table]] = {}
        self.tables: set[int] = set()
        """The numbers of the tables that have a string id."""
        self._scan(config, data)

    def _scan(self, config: Config, data: Sequence[str]) -> None:
        decoder = Decoder(config, "score")
        pairs = zip(config.features, decoder.ids, strict=True)
        features = [(x.table_number, column) for x, column in pairs if x.table.rows is None and x.table.buckets is None]
        columns = [column for _, column in features]
        files = open_files("--data", list_files("--data", data), columns, config.data, str(self._folder))
        if not columns:
            return
        reader = GroupReader(columns)
        size = 0
        for records in (records for group in files.groups for records in reader.pieces(group)):
            for table, column in features:
                size += self._add(table, flatten(decoder.ids_and_weights(records, column)[0])[1].drop_null())
            if size > _BUFFERED_BYTES:
                self._flush()
                size = 0
        self._flush()

    def _add(self, table: int, elements: pa.Array) -> int:
        if not (is_text(elements.type) or is_time(elements.type)):
            return 0
        texts = pc.unique(spelled(elements) if is_time(elements.type) else elements).cast(pa.large_binary())
        ids = to_ids(texts)
        hashed = pc.not_equal(texts, pa.array(ids).cast(pa.large_string()).cast(texts.type))
        new = np.flatnonzero(hashed.to_numpy(zero_copy_only=False))
        new = new[self._seen.put(np.full(len(new), table), ids[new], np.zeros(len(new))) < 0]
        if not len(new):
            return 0
        self.tables.add(table)
        part = pa.table([ids[new], _as_text(texts.take(new))], schema=_SCHEMA)
        self._waiting.setdefault(table, []).append(part)
        return part.nbytes

    def _flush(self) -> None:
        while self._waiting:
            table, parts = self._waiting.popitem()
            names = pa.concat_tables(parts)
            files = files_of(names["id"].to_numpy(), self._bits[table])
            order = np.argsort(files)
            for chosen in np.split(order, np.flatnonzero(np.diff(files[order])) + 1):
                with self._path(table, files[chosen[0]]).open("ab") as file:
                    file.writelines(batch.serialize() for batch in names.take(chosen).to_batches())

    def _path(self, table: int, number: int) -> Path:
        return self._folder / f"{table}-{number}.names"

    def of(self, table: int, number: int, ids: np.ndarray) -> pa.Array:
        """Return the strings of the ids of one of a table's files, with null where the data has none."""
        path = self._path(table, number)
        messages = pa.ipc.MessageReader.open_stream(path.read_bytes() if path.exists() else b"")
        names = pa.Table.from_batches([pa.ipc.read_record_batch(message, _SCHEMA) for message in messages], _SCHEMA)
        return names["name"].combine_chunks().take(pc.index_in(ids, names["id"].combine_chunks()))


def _as_text(texts: pa.Array) -> pa.Array:
    """Return bytes as strings, with null for those that are not UTF-8."""
    with suppress(pa.ArrowInvalid):
        return texts.cast(pa.string())
    decoded = ((value, value.decode(errors="ignore")) for value in texts.to_pylist())
    return pa.array([text if text.encode() == value else None for value, text in decoded], pa.string())
