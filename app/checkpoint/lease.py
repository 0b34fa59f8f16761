"""Keeps two live runs out of one folder. Object stores have no locks, so it is a file that its owner keeps changing."""

import json
import logging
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

from ..errors import InputError, StorageError
from .folder import Folder

log = logging.getLogger(__name__)
_READS_TO_EXPIRY = 30
_NOT_RENEWED = (
    "The lease on %s was not renewed: %s. Until that works again, a second run could start there and take over."
)


def _process_space() -> str:
    """Return a name that two processes share only if they see the same process ids."""
    with suppress(OSError):
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip() + os.readlink("/proc/self/ns/pid")
    return uuid.uuid4().hex


@contextmanager
def lease(folder: Folder, expiry_seconds: float = 15) -> Iterator[None]:
    """Hold the folder for this run, or raise InputError if a live run has it.

    Each run writes its own file before it looks for others, so of any two at least one sees the other. Of runs that
    are all still looking, the one whose file has the first name wins.
    """
    name = f"lease/{uuid.uuid4().hex}.json"
    held, released = threading.Event(), threading.Event()
    owner = {"version": 1, "host": socket.gethostname(), "pid": os.getpid(), "space": _process_space()}

    def renew() -> None:
        # Always the same length: a remote read asks for the size first, and then for the bytes.
        state = {"holds": int(held.is_set()), "renewal": uuid.uuid4().hex}
        folder.write(name, json.dumps(owner | state).encode(), durable=False)

    def keep_renewing() -> None:
        warned = False
        while not released.wait(expiry_seconds / 8):
            try:
                renew()
            except Exception as error:
                if not warned:
                    log.warning(_NOT_RENEWED, folder.show(""), str(error).rstrip("."))
                warned = True

    renew()
    thread = threading.Thread(target=keep_renewing, name="lease", daemon=True)
    thread.start()
    try:
        for other in folder.names("lease"):
            if other != name and other.endswith(".json"):
                _outlast(folder, other, expiry_seconds, goes_first=name < other)
        held.set()
        yield
    finally:
        released.set()
        thread.join(expiry_seconds)
        with suppress(StorageError):
            folder.delete(name)


def _outlast(folder: Folder, name: str, expiry_seconds: float, goes_first: bool) -> None:
    """Return once another run's lease is released or its owner is dead, and raise if this run must give way.

    It watches for a change instead of reading a time in the file, since machines' clocks differ. Silence is counted in
    reads, so that time in which the store answered nobody does not count.
    """
    last, unchanged, missing = None, 0, 0
    while unchanged < _READS_TO_EXPIRY:
        try:
            content, missing = folder.read(name), 0
        except FileNotFoundError:
            if (missing := missing + 1) == 2:  # Once is not enough: HDFS replaces a file by deleting it first.
                return
        else:
            owner = _owner_of(content)
            if owner["space"] == _process_space() and not psutil.pid_exists(owner["pid"]):
                break
            if last not in (None, content) and (owner["holds"] or not goes_first):
                raise InputError(
                    f"{folder.show('')} is in use by a live run: process {owner['pid']} on {owner['host']}. "
                    "Stop that run, or choose another run.dir."
                )
            last, unchanged = content, unchanged + 1 if content == last else 0
        time.sleep(expiry_seconds / _READS_TO_EXPIRY)
    folder.delete(name)


def _owner_of(content: bytes) -> dict[str, Any]:
    owner: dict[str, Any] = {"host": "an unknown host", "pid": "unknown", "space": None, "holds": 1}
    with suppress(ValueError):  # A power cut can tear it. Only silence shows that its owner is dead.
        owner |= json.loads(content)
    return owner
