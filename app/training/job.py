"""Checks a config against its data, its model and its last checkpoint, before any cluster starts."""

import hashlib
import json
import uuid
from dataclasses import dataclass, replace
from typing import Any

from ..checkpoint.archive import Archive
from ..checkpoint.data_files import DataFile, find_training_files
from ..checkpoint.folder import Folder
from ..checkpoint.manifest import Manifest
from ..checkpoint.resumable import BAD_ROWS, TABLE_VERSIONS, check_settings, fixed_settings
from ..checkpoint.stored_order import in_stored_order
from ..checkpoint.warm_start import WarmStart, check_same_source, find_warm_start
from ..config import Config
from ..config.fitted import Fitted
from ..data.dataset import open_dataset
from ..data.listing.overlap import pretrained_locations
from ..data.reading.conversion import ConvertedFile
from ..data.reading.groups import RowGroup
from ..models.build import build_model
from ..planning.profile import Profile, take_profile
from .dense import load_model
from .lone_sample import warn_of_lone_samples
from .warm_weights import weights_to_start_anew


@dataclass(frozen=True)
class Job:
    """What every rank is given. The files are listed once, so that all ranks see the same ones."""

    config: Config
    run: str
    """Names the run across all of its restarts."""
    settings: dict[str, Any]
    """The settings that a resumed run may not change, by dotted key."""
    data: list[DataFile]
    train: list[RowGroup]
    eval: list[RowGroup]
    pretrained: dict[str, list[RowGroup]]
    profile: Profile
    saved_bytes: int
    """The size of the checkpoint that the run began from."""
    skipped_rows: int
    copies: list[ConvertedFile]
    """The files that were converted to Parquet for this run."""
    warm_start: WarmStart | None
    """The other run's checkpoint to begin from. None once this run has a checkpoint of its own."""
    last: Manifest | None = None
    """The run's newest checkpoint when the job was prepared."""
    arrived: int = 0
    """How many files of `data.train` are left out, since they arrived after the run began."""

    def steps(self, after: int) -> range:
        """Return the numbers of all of the run's steps. `after` is the step of its warm start, or 0."""
        return range(after + 1, after + 1 + self.config.train.steps(sum(group.rows for group in self.train)))


def prepare_job(config: Config) -> Job:
    """List and sample the data, build the model once, and check both against the run's last checkpoint.

    Raises InputError for whatever would keep the run from starting or resuming.
    """
    archive, warm, fitted = Archive(Folder(config.run_dir)), None, Fitted()
    if last := archive.latest():
        check_same_source(config.run.warm_start, config.run_dir, last)
        config, fitted = in_stored_order(config, last.settings), last.fitted
    elif warm := find_warm_start(config):
        config, fitted = in_stored_order(config, warm.manifest.settings), warm.fitted(config.data)
    begun = last.settings.get(TABLE_VERSIONS, {}) if last else None
    settings = fixed_settings(config, begun)
    if last:
        check_settings(settings, last.settings, config.run_dir)
    files = find_training_files(
        config.data, last.data if last else None, config.run_dir, pretrained_locations(config.tables)
    )
    dataset = open_dataset(replace(config, fitted=fitted), files.paths, begun)
    config = dataset.config
    settings[BAD_ROWS] = dataset.skipped_train_rows
    profile = take_profile(config, dataset.train, dataset.pretrained)
    model = build_model(config)
    warn_of_lone_samples(model, config)

    if last:
        check_settings(settings, last.settings, config.run_dir)  # Now with the count of bad rows.
        with archive.explaining_damage():
            load_model(model, archive.read_whole(last.dense))
        run = last.run
    else:
        if warm:
            warm = replace(warm, anew=weights_to_start_anew(model, config, warm))
        run = _name_run(archive, config, settings, files.recorded, warm)
    if versions := dataset.versions:
        settings[TABLE_VERSIONS] = versions
    return Job(
        config=config,
        run=run,
        settings=settings,
        data=files.recorded,
        train=dataset.train,
        eval=dataset.eval,
        pretrained=dataset.pretrained,
        profile=profile,
        saved_bytes=last.total_bytes if last else 0,
        skipped_rows=dataset.skipped_rows,
        copies=dataset.copies,
        warm_start=warm,
        last=last,
        arrived=files.arrived,
    )


def _name_run(
    archive: Archive, config: Config, settings: dict[str, Any], data: list[DataFile], warm: WarmStart | None
) -> str:
    """Return an id for a run that has no checkpoint yet.

    It keeps the id of the folder's last attempt only if that attempt computed the same steps.
    """
    rules = [repr(config.sparse.embedding_of(table)) for table in config.tables.values()]
    ancestors = warm.manifest.descent.attempts if warm else []
    recipe = [[settings, *ancestors], [file.fingerprint for file in data], rules, repr(config.train)]
    digest = hashlib.sha256(json.dumps(recipe).encode()).hexdigest()[:12]
    before = [attempt.run for attempt in archive.attempts()[-1:] if attempt.run.startswith(digest)]
    return before[0] if before else digest + uuid.uuid4().hex[:12]
