"""A listed file's path, which carries what is known about the file to whoever reads it."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import pyarrow as pa

from ...errors import InputError
from ...text.uris import join
from ..columns import Column, partition, partitions
from .delta_tables import TablePart, TableVersion
from .fingerprints import FileSignature, stamp


class ListedFile(str):
    """A path that also carries its Delta table's part and its signature.

    It is a `str`, but any text made from it is a plain `str` again, so pass it on as it is.
    """

    part: TablePart | None
    """What the log says about the file, if it belongs to a Delta table."""
    signature: FileSignature | None
    """The file's content as a run has recorded it, if a run has."""

    def __new__(cls, path: str, part: TablePart | None = None, signature: FileSignature | None = None) -> "ListedFile":
        listed = super().__new__(cls, path)
        listed.part, listed.signature = part, signature
        return listed


def part_of(path: str) -> TablePart | None:
    """Return what a Delta table's log says of a listed file, or None if the file is in no table."""
    return path.part if isinstance(path, ListedFile) else None


def signature_of(path: str) -> FileSignature | None:
    """Return the signature that a listed file carries, if any."""
    return path.signature if isinstance(path, ListedFile) else None


def version_of(path: str) -> TableVersion | None:
    """Return the version of the Delta table that a file was listed from, if any."""
    return part.table.version if (part := part_of(path)) else None


def versions_of(paths: Iterable[str]) -> list[TableVersion]:
    """Return the versions of the Delta tables that the files belong to, sorted."""
    return sorted({version for path in paths if (version := version_of(path))})


def folder_value(path: str, column: Column) -> pa.Scalar | None:
    """Return the column's value if a `key=value` folder in the path gives it, or else None.

    Folders inside a Delta table do not count, since its log gives their values.
    """
    return partition(_outside_table(path), column)


def folder_keys(path: str) -> list[str]:
    """Return the names of the columns that `folder_value` has a value for."""
    return list(partitions(_outside_table(path)))


def _outside_table(path: str) -> str:
    return join(version.root, "file") if (version := version_of(path)) else path


@contextmanager
def explaining_vacuum(path: str) -> Iterator[None]:
    """Make an InputError in the block name the Delta table and its version, if this file of the table is gone."""
    try:
        yield
    except InputError:
        if (version := version_of(path)) and not stamp(path):
            raise version.lost(f"{path} is gone") from None
        raise
