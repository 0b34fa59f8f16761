"""`embank predict`."""

import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

import pyarrow as pa

from app.data.columns import Column
from app.data.conversion import FOLDER
from app.data.dataset import open_to_score
from app.data.selection import BadRows
from app.errors import InputError
from app.filesystems import locate
from app.serving.coverage import Coverage
from app.serving.kept_columns import KeptColumns
from app.serving.output_places import check_scores_output
from app.serving.score_files import ScoreFile
from app.serving.scorer import require_whole, score_columns
from app.serving.scoring import Runner, Task, reported
from app.serving.staging import staged
from app.serving.trained import Trained
from app.uris import is_uri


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
