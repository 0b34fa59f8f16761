"""Finds the training and eval parts of a folder by their names, such as `clicks_train.csv` and `valid/`."""

import fnmatch
import logging
import re
from collections.abc import Sequence
from glob import has_magic
from urllib.parse import quote

from pyarrow import fs

from ..config.convert import to_location
from ..config.data import DataConfig
from ..data.columns import Column, ColumnNames
from ..data.listing.discovery import list_files
from ..data.listing.globs import is_hidden
from ..data.listing.listed import folder_value
from ..data.listing.table_folders import child_of
from ..data.read_errors import reading
from ..data.reading.delta_source import open_listed
from ..filesystems import locate
from ..text.uris import is_uri, join

# By the word that marks it. The parts to evaluate on are in order of preference.
_PARTS = {
    "train": "train",
    "training": "train",
    "eval": "eval",
    "evaluation": "eval",
    "valid": "valid",
    "validation": "validation",
    "val": "val",
    "dev": "dev",
    "test": "test",
    "testing": "test",
}


def find_splits(location: str) -> tuple[list[str], list[list[str]]]:
    """Return the locations to train on, and the locations of each part that could be evaluated on, best first.

    Unless `location` is a folder that has both kinds of part, all of it is to be trained on.
    """
    names = _names_in(to_location(location))
    marks = {name: parts for name in names if (parts := _parts_named_in(name))}
    shared = set.intersection(*marks.values()) if marks else set()  # Such as the "test" of `ab_test_train.csv`.
    found = {}
    for part in dict.fromkeys(_PARTS.values()):
        own = [name for name, parts in marks.items() if parts - shared == {part} or parts == shared == {part}]
        # Beside `train.csv`, `train_labels.csv` is something else.
        if chosen := [name for name in own if name.lower().split(".")[0] in _PARTS] or own:
            found[part] = _locations(location, chosen, names)
    train = found.pop("train", None)
    return (train, list(found.values())) if train and found else ([location], [])


def has_labels(locations: Sequence[str], data: DataConfig) -> bool:
    """Return whether a part has the label columns, and so can be evaluated on. A competition's test file has none."""
    path = list_files("DATA", [to_location(locations[0])])[0]
    # Text without a header may leave out a label only if none is expected.
    names = ColumnNames(path, open_listed(path, data, [] if data.columns else data.labels).names())
    for label in (Column(name, "--label", "raw") for name in data.labels):
        if not names.alike(label) and folder_value(path, label) is None:
            logging.getLogger(__name__).info("Leaving out %s, which has no column %r.", locations[0], label.name)
            return False
    return True


def _names_in(folder: str) -> list[str]:
    filesystem, path = locate(folder)
    with reading(folder):
        if filesystem.get_file_info(path).type != fs.FileType.Directory:
            return []
        entries = filesystem.get_file_info(fs.FileSelector(path))
    return sorted(info.base_name for info in entries if info.size != 0 and not is_hidden(info.base_name))


def _parts_named_in(name: str) -> set[str]:
    words = re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)
    return {_PARTS[word] for word in map(str.lower, words) if word in _PARTS}


def _locations(folder: str, chosen: list[str], names: list[str]) -> list[str]:
    """Return the locations of the `chosen` names. Numbered shards become one glob, if it matches no other name."""
    start = re.split(r"\d", chosen[0])[0]
    is_plain = quote(start) == start and not has_magic(folder.partition("?")[0] if is_uri(folder) else folder)
    if len(chosen) > 1 and start and is_plain and fnmatch.filter(names, f"{start}*") == chosen:
        return [join(folder, f"{start}*")]
    return [child_of(folder, name) for name in chosen]
