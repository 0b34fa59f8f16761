"""A trained model, wherever it lies: a run's newest checkpoint, or an export."""

import logging
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TypeVar

from ..checkpoint.archive import Archive
from ..checkpoint.folder import Folder
from ..checkpoint.manifest import Manifest
from ..checkpoint.pinning import MOST_TRIES, PinnedFolder, RetiredError, copy_files, hard_links, outrun_error
from ..checkpoint.stored_class import read_model_class
from ..config.model_class import ModelClass
from ..errors import InputError
from ..models.user_modules import import_model_from
from ..storage.disk import disk_errors
from ..storage.scratch import scratch_folder
from .exports.description import DESCRIPTION, Description
from .exports.from_checkpoint import Exporter, describe
from .exports.whole_files import write_class
from .staging import fetched

T = TypeVar("T")


@dataclass(frozen=True)
class Trained:
    """A trained model at a location: a run's newest checkpoint, or an export."""

    location: str
    description: Description
    manifest: Manifest | None
    """The checkpoint's manifest for a run, and None for an export."""
    working_directory: str = field(default_factory=os.getcwd)
    pins: Path | None = None
    """A folder with links to the checkpoint's files, or copies of them."""

    @staticmethod
    def find(location: str) -> "Trained":
        """Return the export or the run at a location. Raises InputError if there is neither."""
        if description := find_export(location):
            return Trained(location, description, None)
        if not os.path.isfile(location) and (manifest := Archive(Folder(location)).latest()):
            return Trained(location, describe(manifest), manifest)
        raise InputError(f"{location} holds no checkpoint and no export. Give a run.dir, or an export's folder.")

    @property
    def archive(self) -> Archive:
        """The run's checkpoint files, read through `pins` if there are any."""
        return Archive(PinnedFolder(self.location, self.pins))

    def while_pinned(self, work: Callable[["Trained"], T], scratch: Path, since: int | None = None) -> T:
        """Call `work` with the model, and keep a run that is training from deleting its checkpoint meanwhile.

        Hard links keep the files. Where there are none, `work` may be called again, with the newest checkpoint. Its
        files are then first copied to `scratch`, and each further try copies only those that are new.

        Args:
            work: It must leave nothing behind if it fails.
            scratch: A local folder for temporary files.
            since: The step up to which `work` needs no rows, if any.
        """
        if self.manifest is None:
            return work(self)
        model = self
        with scratch_folder(scratch) as copies:
            for tries in range(MOST_TRIES):
                assert model.manifest is not None
                names = _files_to_score(model.manifest, since)
                try:
                    with hard_links(model.location, names, scratch) as pins:
                        if pins is None and tries:
                            copy_files(model.location, model.manifest, names, pins := copies)
                        return work(replace(model, pins=pins))
                except RetiredError as error:
                    model = Trained.find(self.location)
                    logging.getLogger(__name__).info("%s Going on to step %d.", error, model.description.step)
        raise outrun_error(self.location)

    def find_user_model(self) -> None:
        """Let a run's model class be imported from the working directory, as in training. An export has its own."""
        if self.manifest:
            import_model_from(self.working_directory, self.manifest.settings["model.name"])

    def model_class(self) -> ModelClass | None:
        """Return the class that a run stores, if it was trained with one that cannot be imported."""
        if self.manifest is None:
            return None
        return read_model_class(Folder(self.location), self.manifest.settings["model.name"])

    @contextmanager
    def as_export(self, scratch: Path) -> Iterator[tuple[Path, Description]]:
        """Yield a local folder that holds the model as an export, and its description.

        A remote export is downloaded, and a run is exported, since a checkpoint's rows cannot be read by id.
        """
        if self.manifest is None:
            with fetched(self.location, scratch) as folder:
                try:
                    yield folder, self.description
                except InputError as error:  # A damaged file is to be named where it lies, and not by its copy.
                    shown = Folder(self.location).show("")
                    raise InputError(str(error).replace(f"{folder}/", shown)) from None
            return
        with scratch_folder(scratch) as folder:
            with disk_errors(folder, "write to"):
                write_class(folder, self.model_class())
                description = Exporter(self.archive, self.manifest, self.description).write(folder)
            yield folder, description


def find_export(location: str) -> Description | None:
    """Return the description of the export at a location, or None if none is there."""
    if not os.path.isfile(location):
        folder = Folder(location)
        with suppress(FileNotFoundError):
            return Description.decode(folder.read(DESCRIPTION), folder.show(DESCRIPTION))
    return None


def _files_to_score(manifest: Manifest, since: int | None) -> list[str]:
    """Return the names of the checkpoint files that scoring reads, newest first, since those are retired first."""
    layers = [layer for layer in reversed(manifest.layers) if since is None or layer.step > since]
    return [manifest.dense.name, *(file.name for layer in layers for file in layer.files)]
