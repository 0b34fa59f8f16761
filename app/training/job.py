"""Checks a config against its data, its model and its last checkpoint, before any cluster starts."""

import hashlib
import json
import logging
import uuid
from dataclasses import dataclass
from typing import Any

from app.checkpoint.archive import Archive
from app.checkpoint.folder import Folder
from app.checkpoint.manifest import DataFile
from app.checkpoint.resumable import check_settings, find_again, fixed_settings
from app.checkpoint.warm_start import WarmStart, check_same_source, find_warm_start
from app.config import Config
from app.config.fitted import Fitted
from app.data.conversion import Copy
from app.data.dataset import open_dataset
from app.data.discovery import fingerprint, list_files
from app.data.groups import RowGroup
from app.models.build import build_model
from app.planning.profile import Profile, take_profile
from app.training.dense import load_model
from app.uris import without_credentials

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Job:
    """What every rank is given. The files are listed once, so that all ranks see the same ones."""

    config: Config
    run: str
    """Names the run across all of its restarts."""
    settings: dict[str, Any]
    data: list[DataFile]
    train: list[RowGroup]
    eval: list[RowGroup]
    pretrained: dict[str, list[RowGroup]]
    profile: Profile
    saved_bytes: int
    """The size of the checkpoint that the run began from."""
    skipped_rows: int
    copies: list[Copy]
    warm_start: WarmStart | None
    """Until the run has a checkpoint of its own."""


def prepare_job(config: Config) -> Job:
    archive = Archive(Folder(config.run_dir))
    paths, settings = list_files("data.train", config.data.train), fixed_settings(config)
    if last := archive.latest():
        check_same_source(config, last)
        check_settings(settings, last.settings, config.run_dir)
        listed, paths = paths, find_again(last.data, paths, config.run_dir)
        if arrived := len(set(listed) - set(paths)):
            log.info("Leaving out %d file(s) that arrived after this run began.", arrived)
    warm = None if last else find_warm_start(config, settings)
    dataset = open_dataset(config, paths, last.fitted if last else warm.fitted(config) if warm else Fitted())
    config, settings["the count of bad rows"] = dataset.config, dataset.skipped_train_rows
    profile, model = take_profile(config, dataset.train, dataset.pretrained), build_model(config)
    if last:
        check_settings(settings, last.settings, config.run_dir)
        with archive.explaining_damage():
            load_model(model, archive.read_whole(last.dense))
    elif warm:
        with (source := Archive(Folder(warm.location))).explaining_damage():
            _, anew = load_model(model, source.read_whole(warm.manifest.dense), strict=False)
        if anew:
            log.warning("These dense weights are new or have another shape, so they start anew: %s.", ", ".join(anew))
    data = last.data if last else [DataFile(without_credentials(path), fingerprint(path)) for path in paths]
    run = (
        last.run
        if last
        else _name_run(archive, config, [settings, *(warm.manifest.descent.attempts if warm else [])], data)
    )
    saved_bytes = sum(file.bytes for file in last.files) if last else 0
    groups = dataset.train, dataset.eval, dataset.pretrained
    return Job(config, run, settings, data, *groups, profile, saved_bytes, dataset.skipped_rows, dataset.copies, warm)


def _name_run(archive: Archive, config: Config, settings: list[Any], data: list[DataFile]) -> str:
    """With no checkpoint yet, it is the same run as the last one here only if it computes the same steps."""
    rules = [repr(config.embedding_of(table)) for table in config.tables.values()]
    recipe = [settings, [file.fingerprint for file in data], rules, repr(config.train)]
    digest = hashlib.sha256(json.dumps(recipe).encode()).hexdigest()[:12]
    before = [attempt.run for attempt in archive.attempts()[-1:] if attempt.run.startswith(digest)]
    return before[0] if before else digest + uuid.uuid4().hex[:12]
