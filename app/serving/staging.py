"""Outputs that appear whole or not at all, and local copies of remote exports."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from pyarrow import fs

from app.checkpoint.folder import cause_of
from app.errors import InputError, StorageError
from app.filesystems import locate, sync_path
from app.serving.description import DESCRIPTION
from app.storage.scratch import scratch_folder
from app.uris import is_uri

_COPY_BYTES = 2**23


def default_scratch() -> Path:
    """Not /tmp, which is often memory."""
    return Path(tempfile.gettempdir() if "TMPDIR" in os.environ or not os.access("/var/tmp", os.W_OK) else "/var/tmp")


@contextmanager
def _blaming(action: str, location: object) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise StorageError(
            f"Cannot {action} {location}: {cause_of(error)}. Check the path and its free space."
        ) from None


def refuse_if_taken(location: str) -> None:
    filesystem, path = locate(location)
    with _blaming("write", location):
        found = filesystem.get_file_info(path)
        if found.is_file or filesystem.get_file_info(fs.FileSelector(path, allow_not_found=True)):
            raise InputError(f"{location} exists, and something may be reading it. Delete it, or give a new path.")


@contextmanager
def staged(location: str, scratch: Path) -> Iterator[Path]:
    """A local path, whose file or folder then moves to the location. In an object store, `export.json` goes last."""
    parent = scratch if is_uri(location) else Path(location).parent
    with _blaming("write", location), scratch_folder(parent) as folder:
        path = folder / "output"
        yield path
        contents = [path] if path.is_file() else sorted(path.rglob("*"), key=lambda file: file == path / DESCRIPTION)
        if is_uri(location):
            _upload(path, contents, location)
        else:
            for file in {*contents, path}:
                sync_path(file)
            path.replace(location)
            sync_path(parent)


def _upload(path: Path, contents: list[Path], location: str) -> None:
    filesystem, root = locate(location)
    for file in filter(Path.is_file, contents):
        target = root + str(file).removeprefix(str(path))
        with file.open("rb") as source, filesystem.open_output_stream(target, compression=None) as stream:
            shutil.copyfileobj(source, stream, _COPY_BYTES)


@contextmanager
def fetched(location: str, scratch: Path) -> Iterator[Path]:
    if not is_uri(location):
        yield Path(location)
        return
    with scratch_folder(scratch) as folder:
        filesystem, root = locate(location)
        with _blaming("download", location):
            for file in filesystem.get_file_info(fs.FileSelector(root, recursive=True)):
                target = Path(os.path.normpath(folder / "export" / file.path[len(root) :].lstrip("/")))
                if file.is_file and target.is_relative_to(folder):  # An object's name may have "..".
                    target.parent.mkdir(parents=True, exist_ok=True)
                    with filesystem.open_input_stream(file.path, compression=None) as source, target.open("wb") as copy:
                        shutil.copyfileobj(source, copy, _COPY_BYTES)
        yield folder / "export"
