"""A trained model, wherever it lies: a run's newest checkpoint, or an export."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

from app.checkpoint.archive import Archive
from app.checkpoint.folder import Folder
from app.checkpoint.manifest import Manifest
from app.errors import InputError
from app.serving.description import DESCRIPTION, Description
from app.serving.export import Exporter, describe
from app.serving.staging import fetched
from app.storage.disk import disk_errors
from app.storage.scratch import scratch_folder


@dataclass(frozen=True)
class Trained:
    location: str
    description: Description
    manifest: Manifest | None
    """If it is a run."""
    working_directory: str = field(default_factory=os.getcwd)

    @staticmethod
    def find(location: str) -> "Trained":
        folder = Folder(location)
        if not os.path.isfile(location):
            with suppress(FileNotFoundError):
                return Trained(location, Description.decode(folder.read(DESCRIPTION), folder.show(DESCRIPTION)), None)
            if manifest := Archive(folder).latest():
                return Trained(location, describe(manifest), manifest)
        raise InputError(f"{location} holds no checkpoint and no export. Give a run.dir, or an export's folder.")

    def find_user_model(self) -> None:
        """A run's is imported from the working directory, as in training. An export brings its own."""
        if self.manifest and self.working_directory not in sys.path:
            sys.path.append(self.working_directory)

    @contextmanager
    def as_export(self, scratch: Path) -> Iterator[tuple[Path, Description]]:
        """A local folder. A run is exported first, since its files cannot be read by id."""
        if self.manifest is None:
            with fetched(self.location, scratch) as folder:
                yield folder, self.description
            return
        with scratch_folder(scratch) as folder:
            with disk_errors(folder, "write to"):
                description = Exporter(Archive(Folder(self.location)), self.manifest, self.description).write(folder)
            yield folder, description
