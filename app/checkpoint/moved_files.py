"""Recognises a run's files among those that `data.train` has now. They may have moved, and others may have arrived."""

import functools
from collections import deque
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import NamedTuple

from ..data.columns import partitions
from ..data.listing.delta_tables import TableVersion
from ..data.listing.discovery import identity
from ..data.listing.fingerprints import FileSignature, digest, fingerprint, stamp
from ..data.listing.listed import explaining_vacuum, version_of
from ..errors import InputError
from ..text.uris import is_uri, last_part, without_credentials

# From the likeliest candidates to all of them, so that few files but the run's own are read.
_LIKENESSES: list[Callable[[str], Hashable]] = [
    lambda path: (last_part(path), *partitions(path).items()),
    lambda path: (last_part(path), *list(partitions(path).items())[-1:]),
    last_part,
    lambda path: None,
]


class RecordedFile(NamedTuple):
    """A training file to find again, as a checkpoint recorded it."""

    path: str
    """Where the file was when the run began."""
    signature: FileSignature
    version: TableVersion | None


def find_again(files: Sequence[RecordedFile], paths: Sequence[str], run_dir: str) -> list[tuple[str, str]]:
    """Return each file's present path, from among `paths`, and its stamp.

    Raises InputError, which refuses the resume, if a file has changed or is gone.
    """
    search = _Search(files, paths)
    search.in_place()
    for likeness in [] if search.changed else _LIKENESSES:
        search.among_alike(likeness)
    search.as_twins()
    for at, file in enumerate(files):
        if at not in search.found and (not search.changed or at in search.changed):
            raise _refusal(file, search.is_replaced(at), run_dir)
    return [(search.found[at], search.stamp(search.found[at])) for at in range(len(files))]


def _refusal(file: RecordedFile, is_replaced: bool, run_dir: str) -> InputError:
    if file.version and not is_replaced:
        return file.version.lost(f"data.train no longer has {file.path} as a part of that version")
    change = "has changed" if is_replaced else "is no longer in data.train"
    return InputError(
        f"Cannot resume the run in {run_dir}: {file.path} {change}. "
        "Put it back to resume, or set another run.dir to train from the start."
    )


class _Search:
    """Matches recorded files to present paths, in several passes.

    Every pass looks a file up by a key, so the work is linear even if all files have one name.
    """

    def __init__(self, files: Sequence[RecordedFile], paths: Sequence[str]) -> None:
        self._files, self._paths = files, paths
        self.found: dict[int, str] = {}
        """The present path of each file that has been found, by the file's number."""
        self.changed: set[int] = set()
        self.stamp = functools.cache(stamp)
        self._fingerprint, self._digest = functools.cache(_fingerprint), functools.cache(digest)

    def in_place(self) -> None:
        """Check the files whose paths are still listed, or link to listed files. These may not have moved."""
        places = {without_credentials(path): path for path in self._paths}
        identities = {identity(path) for path in self._paths if not is_uri(path)}
        for at, file in enumerate(self._files):
            path = places.get(file.path)
            if path is None and not (file.version or is_uri(file.path)) and identity(file.path) in identities:
                path = file.path
            if path is None or _table(version_of(path)) != _table(file.version):
                continue
            if self._is_at(file, path):
                self.found[at] = path
            else:
                self.changed.add(at)

    def among_alike(self, likeness: Callable[[str], Hashable]) -> None:
        """Give each file that is still sought the first free path that is alike and has its content."""
        sought = [(at, file, (likeness(file.path), _table(file.version))) for at, file in self._sought()]
        wanted = {key for _, _, key in sought}
        twins: dict[Hashable, deque[str]] = {}
        for path in self._free() if sought else []:
            if (key := (likeness(path), _table(version_of(path)))) in wanted:
                twins.setdefault((key, self._fingerprint(path)), deque()).append(path)
        for at, file, key in sought:
            free = twins.get((key, file.signature.fingerprint), deque())
            if match := next((path for path in free if self._is_at(file, path)), None):
                self.found[at] = match
                free.remove(match)

    def as_twins(self) -> None:
        """Match each file that is still sought to a found file that has the same content.

        Before version 3, a run took a file once under each of its names, and now only one of them is listed.
        """
        found = {self._files[at].signature.fingerprint: at for at in self.found}
        for at, file in list(self._sought()):
            if (twin := found.get(file.signature.fingerprint)) is None or file.version or at in self.changed:
                continue
            values = partitions(self._files[twin].path)
            same_columns = all(values.get(key, value) == value for key, value in partitions(file.path).items())
            if same_columns and self._is_at(file, self.found[twin]):
                self.found[at] = self.found[twin]

    def is_replaced(self, at: int) -> bool:
        """Return whether another file has taken the name of file number `at`, which was not found."""
        file = self._files[at]
        alike = (path for path in self._free() if _table(version_of(path)) == _table(file.version))
        return at in self.changed or last_part(file.path) in map(last_part, alike)

    def _sought(self) -> Iterator[tuple[int, RecordedFile]]:
        return ((at, file) for at, file in enumerate(self._files) if at not in self.found)

    def _free(self) -> list[str]:
        taken = set(self.found.values())
        return [path for path in self._paths if path not in taken]

    def _is_at(self, file: RecordedFile, path: str) -> bool:
        return file.signature.has_hashes_of(path, self.stamp(path), self._fingerprint, self._digest)


def _fingerprint(path: str) -> str:
    with explaining_vacuum(path):
        return fingerprint(path)


def _table(version: TableVersion | None) -> Hashable:
    """Return a key for a version of a Delta table, which stays the same when the table moves."""
    return version and (version.id, version.number)
