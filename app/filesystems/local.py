"""Folders on a local disk."""

import os
from pathlib import Path


def sync_path(path: Path) -> None:
    """Makes a local file's content, or a folder's entries, survive a power cut."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def nearest_existing(path: str) -> Path:
    return next(folder for folder in (Path(path), *Path(path).parents) if os.path.exists(folder))


def make_synced_folder(folder: Path) -> None:
    """Makes a folder and its parents, so that they survive a power cut."""
    if not folder.is_dir():
        make_synced_folder(folder.parent)
        folder.mkdir(exist_ok=True)
        sync_path(folder.parent)
