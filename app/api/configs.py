"""Builds a config from Python's values, and writes the frames among them into the run's folder."""

import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from ..checkpoint.archive import Archive
from ..checkpoint.folder import Folder
from ..config import Config, build_config, load_config
from ..config.fields import Location
from ..data.decoding.decoder import Decoder
from ..errors import EmbankError, InputError
from ..launching.outputs import check_run_dir
from ..text.uris import join, last_part
from .frames import is_frame, naming_frame, write_frame

FRAMES_FOLDER = "frames"
Frames = dict[str, object]
"""By the location that stands for each in a config, until it is written."""


def read_config(config: object, overrides: object) -> tuple[Config, Frames]:
    """Return the config that a path or a dict describes, with the overrides applied, and its frames."""
    frames: Frames = {}
    if not isinstance(overrides, Mapping | None):
        raise InputError(f'overrides is {overrides!r:.80}. Give a dict of dotted keys, as in {{"train.epochs": 2}}.')
    values = _plain(overrides or {}, "", frames)
    if isinstance(config, Mapping):
        return build_config(_plain(config, "", frames), values), frames
    if isinstance(config, str | os.PathLike):
        return load_config(Path(config).expanduser(), values), frames
    raise InputError(f"config is of type {type(config).__name__}. Give the path of a YAML file, or a dict.")


def _plain(value: object, key: str, frames: Frames) -> Any:
    """Return a copy that YAML could have given. A checkpoint stores the config, so nothing else would come back."""
    if key in ("data.train", "data.eval") and is_frame(value):
        frames[location := f"frame://{len(frames)}"] = value
        return location
    if isinstance(value, Mapping):
        return {str(name): _plain(x, f"{key}.{name}" if key else str(name), frames) for name, x in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item, key, frames) for item in value]
    if isinstance(value, np.ndarray | np.generic):
        return _plain(value.tolist(), key, frames)
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, str | int | float | None):
        return value
    remedy = "Give the class as model=." if key in ("model", "model.name") else "Give numbers, text, lists or dicts."
    raise InputError(f"{key} is of type {type(value).__name__}, which a config cannot hold. {remedy}")


@contextmanager
def frames_as_files(config: Config, frames: Frames) -> Iterator[Config]:
    """Yield the config with files in place of its frames. Those that no checkpoint names are deleted afterwards."""
    if not frames:
        yield config
        return
    check_run_dir(config)
    folder, place = Folder(config.run_dir), join(config.run_dir, FRAMES_FOLDER)
    before = folder.names(FRAMES_FOLDER)
    columns = [column.name for column in Decoder(config, "train+eval").columns]
    with ExitStack() as stack:
        for name in before:
            stack.enter_context(naming_frame(join(config.run_dir, name), "the frame that it began with"))

        def as_file(location: Location, key: str) -> Location:
            if location not in frames:
                return location
            path = write_frame(frames[location], place, key, columns)
            if (name := f"{FRAMES_FOLDER}/{last_part(path)}") not in before:
                stack.callback(_delete_unless_needed, folder, name)
            stack.enter_context(naming_frame(path, f"the frame in {key}"))
            return Location(path)

        train = [as_file(location, "data.train") for location in config.data.train]
        evaluation = [as_file(location, "data.eval") for location in config.data.eval]
        yield replace(config, data=replace(config.data, train=train, eval=evaluation))


def _delete_unless_needed(folder: Folder, name: str) -> None:
    with suppress(EmbankError):  # Training has met the same trouble with the folder, and has said so.
        data = last.config.get("data", {}) if (last := Archive(folder).latest()) else {}
        if last_part(name) not in map(last_part, [*data.get("train", []), *data.get("eval", [])]):
            folder.delete(name)
