"""Keeps two live runs out of one folder. Object stores have no locks, so it is a file that its owner keeps changing."""

import json
import os
import socket
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil

from app.checkpoint.folder import Folder
from app.errors import InputError, StorageError


def _process_space() -> str:
    """The same for two processes only if they see the same process ids."""
    with suppress(OSError):
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip() + os.readlink("/proc/self/ns/pid")
    return uuid.uuid4().hex


@contextmanager
def lease(folder: Folder, expiry_seconds: float = 15) -> Iterator[None]:
    name = f"lease/{uuid.uuid4().hex}.json"
    released = threading.Event()
    owner = {"version": 1, "host": socket.gethostname(), "pid": os.getpid(), "space": _process_space()}

    def renew() -> None:
        # Always the same length: a remote read asks for the size first, and then for the bytes.
        folder.write(name, json.dumps({**owner, "renewal": uuid.uuid4().hex}).encode(), durable=False)

    def keep_renewing() -> None:
        while not released.wait(expiry_seconds / 8):
            with suppress(StorageError):
                renew()

    renew()
    thread = threading.Thread(target=keep_renewing, name="lease", daemon=True)
    thread.start()
    try:
        for other in folder.names("lease"):
            if other != name and other.endswith(".json"):
                _outlast(folder, other, expiry_seconds)
        yield
    finally:
        released.set()
        thread.join(expiry_seconds)
        with suppress(StorageError):
            folder.delete(name)


def _outlast(folder: Folder, name: str, expiry_seconds: float) -> None:
    """Watches for a change instead of reading a time in it, since machines' clocks differ."""
    with suppress(FileNotFoundError):  # Released meanwhile.
        first = folder.read(name)
        deadline = time.monotonic() + expiry_seconds
        owner: dict[str, Any] = {"host": "an unknown host", "pid": "unknown", "space": None}
        with suppress(ValueError):  # A power cut can tear it. Only silence shows that its owner is dead.
            owner |= json.loads(first)
        while time.monotonic() < deadline and (owner["space"] != _process_space() or psutil.pid_exists(owner["pid"])):
            time.sleep(expiry_seconds / 30)
            if folder.read(name) != first:
                raise InputError(
                    f"{folder.show('')} is in use by a live run: process {owner['pid']} on {owner['host']}. "
                    "Stop that run, or choose another run.dir."
                )
    folder.delete(name)
