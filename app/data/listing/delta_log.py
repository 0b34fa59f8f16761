"""Reads a Delta table's log with the `deltalake` package. The Parquet files are then read in place, like any others."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, NamedTuple
from urllib.parse import parse_qsl, unquote, urlsplit, urlunsplit

import numpy as np
import pyarrow as pa

from ...errors import InputError
from ...filesystems import locate
from ...text.uris import is_uri, join, last_part, without_credentials
from .delta_tables import TablePart, TableVersion, VersionedTable
from .listed import ListedFile
from .table_folders import child_of

if TYPE_CHECKING:
    from deltalake import DeltaTable

_NO_ROWS = np.empty(0, np.int64)


class DeltaSnapshot(NamedTuple):
    """One version of a Delta table, with its files."""

    table: VersionedTable
    files: dict[ListedFile, list[list[str]]]
    """Each file, with the routes from the root by which a path may name it: by its folders, or its partitions."""


class _LogError(Exception):
    """The `deltalake` package could not read a log. The text is its reason, on one line."""


def read_snapshot(root: str) -> DeltaSnapshot:
    """Read the latest version of the Delta table at `root`."""
    try:
        return _snapshot(root, _load(root, None))
    except _LogError as error:
        raise InputError(
            f"Cannot read the Delta table {root}: {error}. If it has a feature that the deltalake package lacks, "
            "upgrade that package. Otherwise mend the table, or write its rows to Parquet."
        ) from None


def read_snapshot_as_begun(root: str, versions: Sequence[TableVersion]) -> DeltaSnapshot | None:
    """Read the table at `root` in whichever of `versions` belongs to it, or return None if none does.

    The table is recognised by its id, so it may have moved since.
    """
    for version in sorted(versions, key=lambda x: (not x.is_at(root), last_part(x.root) != last_part(root))):
        try:
            if (log := _load(root, version.number)).metadata().id == version.id:
                return _snapshot(root, log)
        except _LogError as error:
            if version.is_at(root):
                raise version.lost(str(error)) from None
    return None


@contextmanager
def _calling_library() -> Iterator[None]:
    from deltalake.exceptions import DeltaError

    try:
        yield
    except (DeltaError, OSError, ValueError, pa.ArrowException) as error:
        # The lines after the first may be a backtrace of Rust's.
        raise _LogError(str(error).strip().partition("\n")[0].rstrip(".")) from None


def _load(root: str, number: int | None) -> "DeltaTable":
    from deltalake import DeltaTable

    uri, options = _for_library(root)
    with _calling_library():
        return DeltaTable(uri, number, options)


def _for_library(root: str) -> tuple[str, dict[str, str]]:
    """Return the location and its options as `deltalake` takes them. Our URIs spell them as `pyarrow.fs` does."""
    if not is_uri(root):
        return root, {}
    uri = urlsplit(root)
    if uri.scheme != "s3":
        return root.partition("?")[0], {}
    given = dict(parse_qsl(uri.query))
    options = {"aws_region": locate(root)[0].region or "us-east-1", "aws_allow_http": "true"}
    if endpoint := given.get("endpoint_override"):
        options["aws_endpoint_url"] = endpoint if is_uri(endpoint) else f"{given.get('scheme', 'https')}://{endpoint}"
    if uri.username and uri.password:
        options |= {"aws_access_key_id": unquote(uri.username), "aws_secret_access_key": unquote(uri.password)}
    return without_credentials(root), options


def _snapshot(root: str, log: "DeltaTable") -> DeltaSnapshot:
    with _calling_library():
        # Loading takes some features that the library cannot read. Asking for deletion vectors refuses those too.
        deleted = _deleted_rows(log) if log.protocol().reader_features else {}
        metadata, added = log.metadata(), pa.table(log.get_add_actions())
        version = TableVersion(without_credentials(root).rstrip("/"), str(metadata.id), log.version())
        mapping = metadata.configuration.get("delta.columnMapping.mode", "none").lower()
        table = VersionedTable(version, pa.schema(log.schema().to_arrow()), mapping)
    files = {}
    for at, entry in enumerate(added["path"].to_pylist()):
        partition = dict(added["partition"][at].items()) if metadata.partition_columns else {}
        absolute = bool(urlsplit(entry).scheme) and ":/" in entry
        rows = deleted.pop(_place(entry if absolute else join(log.table_uri, entry)), _NO_ROWS)
        names = unquote(entry).split("/")
        # Under column mapping, folders have random names, so `table/day=1` can only be found by its values.
        by_values = [*(f"{key}={partition[key]}" for key in metadata.partition_columns), names[-1]]
        path = _elsewhere(root, entry) if absolute else child_of(root, unquote(entry))
        files[ListedFile(path, TablePart(table, partition, rows))] = [by_values] if absolute else [names, by_values]
    if deleted:
        raise _LogError(f"a deletion vector is for {next(iter(deleted))}, which is not among the table's files")
    return DeltaSnapshot(table, files)


def _deleted_rows(log: "DeltaTable") -> dict[str, np.ndarray]:
    """Return the numbers of the deleted rows of each file that has a deletion vector, by the file's `_place`."""
    deleted = {}
    for batch in pa.RecordBatchReader.from_stream(log.deletion_vectors()):
        for uri, kept in zip(batch["filepath"].to_pylist(), batch["selection_vector"], strict=True):
            deleted[_place(uri)] = np.flatnonzero(~kept.values.to_numpy(zero_copy_only=False))
    return deleted


def _place(uri: str) -> str:
    """Return a URI's path, unescaped."""
    return unquote(urlsplit(uri).path)


def _elsewhere(root: str, entry: str) -> str:
    """Return the location of a file that the log names by a whole URI, as a shallow clone's log does."""
    uri, table = urlsplit(entry), urlsplit(root)
    if uri.scheme == "file":
        return _place(entry)
    if uri.scheme in ("s3", "s3a") and table.scheme == "s3":
        user, mark, _ = table.netloc.rpartition("@")
        return urlunsplit(table._replace(netloc=user + mark + uri.netloc, path=uri.path))
    return entry
