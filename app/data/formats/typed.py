"""Formats whose columns have types: Parquet, Arrow IPC and ORC."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from pyarrow import orc

from ...filesystems import open_file
from ...text.uris import is_uri
from ..columns import Column, find_routes, follow, leaves
from ..decoding.arrays import is_list, map_elements, plain
from ..decoding.objects import is_vector
from ..read_errors import reading
from ..records import Records
from .source import Source
from .streams import open_bytes

_ROWS = 8192
_LOCAL_BUFFER_BYTES, _REMOTE_BUFFER_BYTES = 2**16, 2**22  # For each column. A remote read is a round trip.


def open_parquet(file: pa.NativeFile, path: str, footer: pq.FileMetaData | None = None) -> pq.ParquetFile:
    """Open Parquet to read a page at a time, so that a huge row group costs no more memory than a small one."""
    size = _REMOTE_BUFFER_BYTES if is_uri(path) else _LOCAL_BUFFER_BYTES
    return pq.ParquetFile(file, metadata=footer, buffer_size=size, pre_buffer=False, page_checksum_verification=True)


class TypedSource(Source):
    """Reads a file that has an Arrow schema. A struct's field is a column with a dotted name."""

    @abstractmethod
    def schema(self) -> pa.Schema: ...

    @abstractmethod
    def _batches(self, names: list[str]) -> Iterator[pa.RecordBatch]: ...

    def names(self) -> list[str]:
        with reading(self.path, self.kind):
            found = list(leaves(self.schema()))
        vectors = {route for route, kind in found if is_vector(kind)}
        parents = {route[:-1] for route, _ in found} - vectors
        return [".".join(route) for route, _ in found if route not in parents and route[:-1] not in vectors]

    def read(self, columns: Sequence[Column]) -> Iterator[Records]:
        with reading(self.path, self.kind):
            schema = self.schema()
            routes = find_routes(self.path, schema, columns)
            names = list(dict.fromkeys(route[0] for route in routes.values())) or schema.names[:1]
            at = 0
            for whole in self._batches(names):
                for batch in (whole.slice(start, _ROWS) for start in range(0, whole.num_rows, _ROWS)):
                    arrays = {field: _storable(follow(batch, route)) for field, route in routes.items()}
                    yield Records(self.path, np.arange(at, at + batch.num_rows), arrays)
                    at += batch.num_rows


def _storable(array: pa.Array) -> pa.Array:
    """Return the array in a type that Parquet can store, nulls and all."""
    array = plain(array)
    return map_elements(array, plain) if is_list(array.type) else array


class Parquet(TypedSource):
    """A Parquet file."""

    kind = "Parquet"

    def schema(self) -> pa.Schema:
        with open_file(self.path) as file:
            return pq.read_schema(file)

    def _batches(self, names: list[str]) -> Iterator[pa.RecordBatch]:
        with open_file(self.path) as file:
            yield from open_parquet(file, self.path).iter_batches(_ROWS, columns=names, use_threads=False)


class Orc(TypedSource):
    """An ORC file."""

    kind = "ORC"

    def schema(self) -> pa.Schema:
        with open_file(self.path) as file:
            return orc.ORCFile(file).schema

    def _batches(self, names: list[str]) -> Iterator[pa.RecordBatch]:
        with open_file(self.path) as file:
            stripes = orc.ORCFile(file)
            # It would take a dot in a name for a struct's field.
            chosen = None if any("." in name for name in names) else names
            for stripe in range(stripes.nstripes):
                yield stripes.read_stripe(stripe, chosen)


class ArrowFile(TypedSource):
    """A file in Arrow's IPC file format, also known as Feather."""

    kind = "Arrow IPC"

    def schema(self) -> pa.Schema:
        with open_file(self.path) as file:
            return pa.ipc.open_file(file).schema

    def _batches(self, names: list[str]) -> Iterator[pa.RecordBatch]:
        fields = sorted(map(self.schema().get_field_index, names))
        with open_file(self.path) as file:
            reader = pa.ipc.open_file(file, options=pa.ipc.IpcReadOptions(included_fields=fields, use_threads=False))
            yield from map(_checked, map(reader.get_batch, range(reader.num_record_batches)))


class ArrowStream(TypedSource):
    """A file in Arrow's IPC stream format."""

    kind = "an Arrow IPC stream"

    def schema(self) -> pa.Schema:
        with open_bytes(self.path) as stream:
            return pa.ipc.open_stream(stream).schema

    def _batches(self, names: list[str]) -> Iterator[pa.RecordBatch]:
        with open_bytes(self.path) as stream:
            yield from map(_checked, pa.ipc.open_stream(stream))


def _checked(batch: pa.RecordBatch) -> pa.RecordBatch:
    """Validate a batch and return it. Arrow itself takes an IPC file's offsets on trust."""
    batch.validate(full=True)
    return batch
