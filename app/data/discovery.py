"""Lists the files that a path, folder, glob or URI names."""

import fnmatch
import glob
import os
from collections.abc import Sequence
from urllib.parse import quote

from pyarrow import fs

from app.data.read_errors import reading
from app.errors import InputError
from app.filesystems import locate
from app.uris import is_uri, join


def list_files(key: str, locations: Sequence[str]) -> list[str]:
    """In name order. Empty files, checksums and names that start with "." or "_" are skipped unless given."""
    paths = set()
    for location in locations:
        with reading(location):
            found = [path for match in _matches(location) for path in _files_under(match)]
        if not found:
            raise InputError(f"{key}: there are no files at {location}. Check the path.")
        paths.update(found)
    return sorted(paths)


def _matches(location: str) -> list[str]:
    filesystem, path = locate(location)
    if filesystem.get_file_info(path).type != fs.FileType.NotFound:
        return [location]
    if not is_uri(location):
        matches = glob.glob(location, recursive=True)
        return [x for x in matches if not _is_hidden(os.path.basename(x)) and (os.path.isdir(x) or os.path.getsize(x))]
    base, mark, options = location.partition("?")
    parts = base.split("/")
    first = next((i for i, part in enumerate(parts) if i > 2 and glob.has_magic(part)), None)
    if first is None:
        return []
    folder = "/".join(parts[:first]) + mark + options
    return [join(folder, quote(name)) for name in _names_under(folder) if _fits(name.split("/"), parts[first:])]


def _fits(names: list[str], patterns: list[str]) -> bool:
    """Whether a file is, or lies in, something that the glob matches."""
    if not patterns or not names:
        return not patterns
    if patterns[0] == "**":
        return _fits(names, patterns[1:]) or _fits(names[1:], patterns)
    return fnmatch.fnmatchcase(names[0], patterns[0]) and _fits(names[1:], patterns[1:])


def _files_under(location: str) -> list[str]:
    filesystem, path = locate(location)
    if filesystem.get_file_info(path).is_file:
        return [location]
    return [join(location, quote(name) if is_uri(location) else name) for name in _names_under(location)]


def _names_under(folder: str) -> list[str]:
    filesystem, path = locate(folder)
    found = filesystem.get_file_info(fs.FileSelector(path, allow_not_found=True, recursive=True))
    names = [info.path[len(path) :].lstrip("/") for info in found if info.is_file and info.size]
    return [name for name in names if not any(map(_is_hidden, name.split("/")))]


def _is_hidden(name: str) -> bool:
    return name.startswith((".", "_")) or name.endswith(".crc")
