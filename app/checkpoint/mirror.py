"""A shard actor's own copy of its checkpoint files, so that it rolls back without the network."""

import os
from pathlib import Path

from .folder import Folder
from .manifest import Manifest, RowFile, missing_as_damage


class Mirror:
    """A local folder of links to, or copies of, checkpoint files."""

    def __init__(self, path: Path) -> None:
        self.folder = Folder(str(path))
        (path / "files").mkdir(exist_ok=True)

    def add(self, source: Folder, name: str, content: memoryview | None = None) -> None:
        """Link the file where that is possible. Otherwise copy it, from `content` if that is given."""
        if not source.remote:
            try:
                os.link(source.path(name), self.folder.path(name))
            except OSError:
                pass
            else:
                return
        self.folder.write(name, content or source.read(name), durable=False)

    def holding(self, source: Folder, file: RowFile) -> Folder:
        """Return the mirror's folder, after adding the file from `source` if the mirror lacks it."""
        if self.folder.size(file.name) is None:
            with missing_as_damage(file.name):
                self.add(source, file.name)
        return self.folder

    def keep_only(self, manifest: Manifest) -> None:
        """Delete the files that this checkpoint does not need."""
        for name in set(self.folder.names("files")) - {file.name for file in manifest.files}:
            self.folder.delete(name)
