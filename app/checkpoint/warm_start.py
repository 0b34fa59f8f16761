"""Decides what a new run takes over from an earlier one."""

import logging
from dataclasses import dataclass, replace
from typing import Any

from app.checkpoint.archive import Archive
from app.checkpoint.folder import Folder
from app.checkpoint.manifest import Descent, History, Manifest
from app.checkpoint.resumable import completed
from app.config import Config
from app.config.fitted import Fitted
from app.errors import InputError
from app.uris import without_credentials

_MUST_AGREE = ("dim", "optimizer", "dtype", "frozen", "hash", "buckets")


@dataclass(frozen=True)
class WarmStart:
    location: str
    manifest: Manifest
    tables: list[str]
    """Those that go on."""

    @property
    def history(self) -> History:
        """Steps and samples go on counting. The tables' traffic starts at zero."""
        before = self.manifest.history
        return History(before.step, before.samples, tables={x: {"rows": before.tables[x]["rows"]} for x in self.tables})

    def descent(self, config: Config) -> Descent:
        before, step = self.manifest.descent, self.manifest.step
        return replace(
            before,
            source=without_credentials(self.location),
            first_step=step,
            created={name: before.created.get(name, 0) if name in self.tables else step for name in config.tables},
            expired={name: through for name, through in before.expired.items() if name in self.tables},
        )

    def fitted(self, config: Config) -> Fitted:
        """The model has learnt from numbers that were scaled and cut this way, so the new data's are too."""
        before, transforms = self.manifest.fitted, self.manifest.settings["data.transforms"]
        alike = [x for x in config.data.dense if config.data.transforms.get(x) == transforms.get(x)]
        return replace(
            before,
            widths={name: width for name, width in before.widths.items() if name in config.data.dense},
            moments={name: moments for name, moments in before.moments.items() if name in alike},
            boundaries={name: edges for name, edges in before.boundaries.items() if name in self.tables},
        )


def find_warm_start(config: Config, settings: dict[str, Any]) -> WarmStart | None:
    if (location := config.run.warm_start) is None:
        return None
    if (manifest := Archive(Folder(location)).latest()) is None:
        raise InputError(
            f"run.warm_start: {location} holds no checkpoint. Give the run.dir of a run that has saved one."
        )
    then = completed(manifest.settings)
    tables = [name for name in config.tables if _goes_on(name, settings, then, location)]
    changes = ""
    for what, names in (("New", config.tables), ("Dropped", then["tables"])):
        if others := [name for name in names if name not in tables]:
            changes += f" {what} tables: {', '.join(others)}."
    logging.getLogger(__name__).info("Warm-starting from step %s of %s.%s", f"{manifest.step:,}", location, changes)
    return WarmStart(location, manifest, tables)


def _goes_on(table: str, now: dict[str, Any], then: dict[str, Any], location: str) -> bool:
    """Refuses a table whose rows would go on, but no longer fit."""
    if table not in then["tables"]:
        return False
    init_from = f"tables.{table}.init_from"
    if now[init_from] not in ([], then[init_from]):
        return False  # Other pretrained rows start the table anew.
    for key in (f"tables.{table}.{setting}" for setting in _MUST_AGREE):
        if now[key] != then[key]:
            raise InputError(
                f"Cannot warm-start from {location}: {key} was {then[key]} and is now {now[key]}. "
                "Undo that to keep the table's rows, or rename the table to start it anew."
            )
    return True


def check_same_source(config: Config, last: Manifest) -> None:
    """A run that has a checkpoint needs its source no more, but would silently ignore another."""
    if config.run.warm_start and without_credentials(config.run.warm_start) != last.descent.source:
        raise InputError(
            f"{config.run_dir} holds a run that began from {last.descent.source or 'nothing'}, not run.warm_start. "
            "Set another run.dir to warm-start, or remove run.warm_start to resume."
        )
