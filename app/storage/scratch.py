"""A shard's scratch folder. Its owner holds a lock, so that what a killed process left can be told apart."""

import fcntl
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from app.storage.disk import disk_errors

_PREFIX = "embank-scratch-"
_LOCK = "owner.lock"


@contextmanager
def scratch_folder(parent: Path) -> Iterator[Path]:
    with disk_errors(parent, "make a folder in"):
        parent.mkdir(parents=True, exist_ok=True)
        remove_abandoned(parent)
        folder = Path(tempfile.mkdtemp(prefix=_PREFIX, dir=parent))
        lock = os.open(folder / "new.lock", os.O_RDWR | os.O_CREAT, 0o600)
    try:
        # The lock gets its name only once it is held, so that no other process takes it for abandoned.
        with suppress(OSError):  # Without locks, nobody sweeps this folder.
            fcntl.flock(lock, fcntl.LOCK_EX)
            (folder / "new.lock").rename(folder / _LOCK)
        yield folder
    finally:
        os.close(lock)
        shutil.rmtree(folder, ignore_errors=True)


def remove_abandoned(parent: Path) -> None:
    for folder in parent.glob(f"{_PREFIX}*"):
        with suppress(OSError), (folder / _LOCK).open("r+b") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            shutil.rmtree(folder, ignore_errors=True)
