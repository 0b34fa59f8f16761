"""`embank predict`."""

import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

import pyarrow as pa

from ...data.columns import Column
from ...data.dataset import open_to_score
from ...data.reading.conversion import FOLDER
from ...data.reading.selection import BadRows
from ...errors import InputError
from ...filesystems import locate
from ...text.uris import is_uri
from ..output_places import check_scores_output
from ..runtime.coverage import Coverage
from ..runtime.scorer import require_whole, score_columns
from ..staging import staged
from ..trained import Trained
from .kept_columns import KeptColumns
from .score_files import ScoreFile
from .tasks import Runner, Task, reported


def predict(
    model: Trained, data: str, out: str, keep: Sequence[str], scratch: Path, runner: Runner, encoding: str | None = None
) -> int:
    """Writes the scores of `data` to `out`, after the columns to `keep`. Returns how many rows it wrote."""
    require_whole(model.description, model.location)
    config = model.description.config
    config = replace(config, data=replace(config.data, encoding=encoding or config.data.encoding))
    kept = [Column(name, "--keep", "raw") for name in dict.fromkeys(keep)]
    for name, _ in score_columns(config.data.labels):
        if name in keep:
            raise InputError(f"--keep names {name!r}, which is also the output's column. Leave it out.")
    check_scores_output(out, model, data)
    file = ScoreFile.named(out)
    ids = {feature.column for feature in config.features if feature.table.buckets is None}
    with _folder_beside(out) as root:
        groups, _ = open_to_score(config, "DATA", [data], "score", root, BadRows(0), kept)
        types = KeptColumns(kept, groups)

        def write(model: Trained) -> int:
            with staged(out, scratch) as path:
                results = reported(runner(Task(model, scratch, "score", kept), groups), groups, Coverage())
                tables = (pa.table(x | {name: types.widened(name, x[name]) for name in keep}) for x in results)
                return file.write(path, tables, ids)

        return model.while_pinned(write, scratch)


@contextmanager
def _folder_beside(out: str) -> Iterator[str]:
    """For converted data. A cluster's nodes reach it if they reach the output."""
    base, mark, options = out.partition("?") if is_uri(out) else (out, "", "")
    location = f"{base.rpartition('/')[0]}/{FOLDER}-{uuid.uuid4().hex[:8]}{mark}{options}"
    try:
        yield location
    finally:
        filesystem, path = locate(location)
        with suppress(OSError):
            filesystem.delete_dir(path)
