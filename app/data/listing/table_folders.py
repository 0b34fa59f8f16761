"""Recognises the folders of Delta Lake, Iceberg and Hudi tables, in which only some of the files hold current rows."""

import fnmatch
import os
from collections.abc import Iterator
from typing import NamedTuple
from urllib.parse import quote, unquote

from pyarrow import fs

from ...filesystems import locate
from ...text.uris import is_uri, join

DELTA = "Delta Lake"
# By the subfolder that marks it: the format, and a file that must be in there if the subfolder's name is a common one.
# Delta comes first, since it can keep the others' metadata beside its own.
MARKS = {
    "_delta_log": (DELTA, None),
    ".hoodie": ("Apache Hudi", None),
    "metadata": ("Apache Iceberg", "*.metadata.json*"),
}


class TableFolder(NamedTuple):
    """The folder of a table in a format such as Delta Lake or Iceberg."""

    format: str
    root: str


def table_at(folder: str) -> TableFolder | None:
    """Return the table whose root is this folder, or None."""
    filesystem, path = locate(folder)
    for name, (kind, pattern) in MARKS.items():
        if filesystem.get_file_info(mark := f"{path}/{name}").type != fs.FileType.Directory:
            continue
        inside = filesystem.get_file_info(fs.FileSelector(mark)) if pattern else []
        if not pattern or any(fnmatch.fnmatchcase(info.base_name, pattern) for info in inside):
            return TableFolder(kind, folder)
    return None


def child_of(folder: str, name: str) -> str:
    """Return the location of a file or folder below `folder`. In a URI, the name is escaped."""
    return join(folder, quote(name) if is_uri(folder) else name)


def folders_above(location: str) -> Iterator[tuple[str, list[str]]]:
    """Yield each folder that holds the location, nearest first, with the names that lead down from it.

    For a local path, the folders above its target follow, if links lead elsewhere.
    """
    if is_uri(location):
        base, mark, options = location.partition("?")
        parts = base.rstrip("/").split("/")
        for cut in range(len(parts) - 1, 2, -1):
            yield "/".join(parts[:cut]) + mark + options, list(map(unquote, parts[cut:]))
        return
    for path in dict.fromkeys([os.path.abspath(location), os.path.realpath(location)]):
        parts = path.split("/")
        for cut in range(len(parts) - 1, 0, -1):
            yield "/".join(parts[:cut]) or "/", parts[cut:]
