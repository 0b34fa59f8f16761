"""Reads and writes files by location: a local path, or a URI that `pyarrow.fs` knows."""

from app.filesystems.local import nearest_existing, sync_path
from app.filesystems.locations import locate, open_file
from app.filesystems.whole_files import PARTIAL, writing

__all__ = ["PARTIAL", "locate", "nearest_existing", "open_file", "sync_path", "writing"]
