"""The files that a run trains on: listed when it begins, and found again when it resumes."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain

from app.config.data import DataConfig
from app.data.columns import partitions
from app.data.discovery import list_files
from app.data.fingerprints import fingerprint
from app.errors import InputError
from app.uris import last_part, without_credentials


@dataclass(frozen=True)
class DataFile:
    path: str
    fingerprint: str


@dataclass(frozen=True)
class TrainingFiles:
    paths: list[str]
    """Where the run's files are now, in its order."""
    recorded: list[DataFile]
    """What its checkpoints store about them."""
    arrived: int = 0
    """How many other files `data.train` has gained since the run began."""


def find_training_files(data: DataConfig, recorded: Sequence[DataFile] | None, run_dir: str) -> TrainingFiles:
    """Lists `data.train` for a new run, or finds the files that a checkpoint has `recorded`."""
    listed = list_files("data.train", data.train)
    if recorded is None:
        return TrainingFiles(listed, [DataFile(without_credentials(path), fingerprint(path)) for path in listed])
    paths = _find_again(recorded, listed, run_dir)
    return TrainingFiles(paths, list(recorded), len(set(listed) - set(paths)))


def _find_again(recorded: Sequence[DataFile], paths: Sequence[str], run_dir: str) -> list[str]:
    """The run's files among these paths, in its order. They may have moved, and others may have arrived."""
    known = functools.cache(fingerprint)
    by_name: dict[str, list[str]] = {}
    for path in paths:
        by_name.setdefault(last_part(path), []).append(path)
    found = []
    for file in recorded:
        namesakes = by_name.get(last_part(file.path), [])
        same_place = [path for path in namesakes if without_credentials(path) == file.path]
        same_partition = (path for path in namesakes if partitions(path) == partitions(file.path))
        candidates = same_place or chain(same_partition, namesakes, paths)
        match = next((path for path in candidates if known(path) == file.fingerprint), None)
        if match is None:
            change = "has changed" if namesakes else "is no longer in data.train"
            raise InputError(
                f"Cannot resume the run in {run_dir}: {file.path} {change}. "
                "Put it back to resume, or set another run.dir to train from the start."
            )
        found.append(match)
    return found
