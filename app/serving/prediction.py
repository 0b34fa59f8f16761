"""`embank predict`."""

import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import pyarrow as pa

from app.data.columns import Column
from app.data.conversion import FOLDER
from app.data.dataset import open_to_score
from app.data.discovery import list_files
from app.data.parquet_stream import write_stream
from app.data.selection import BadRows
from app.errors import InputError
from app.filesystems import locate
from app.serving.scorer import require_whole, score_columns
from app.serving.scoring import Result, Runner, Task, reported
from app.serving.staging import staged
from app.serving.trained import Trained
from app.uris import is_uri

_OUTPUT_GROUP_BYTES = 2**26


def predict(model: Trained, data: str, out: str, keep: Sequence[str], scratch: Path, runner: Runner) -> int:
    """Returns how many rows it wrote."""
    require_whole(model.description, model.location)
    config = model.description.config
    kept = [Column(name, "--keep", "raw") for name in dict.fromkeys(keep)]
    for name, _ in score_columns(config.data.labels):
        if name in keep:
            raise InputError(f"--keep names {name!r}, which is also the output's column. Leave it out.")
    if out in list_files("DATA", [data]) or Path(out).is_dir():
        raise InputError(f"{out} is a folder, or a part of the data. Give another file to write the scores to.")
    with _folder_beside(out) as root, staged(out, scratch) as path:
        groups, _ = open_to_score(config, "DATA", [data], "score", root, BadRows(0), kept)
        # Text has no types, but ids that are kept for a join should come back as the integers that they are.
        texts = [group.copy.integer_fields if group.copy else {} for group in groups]
        integers = [column.name for column in kept if all(text.get(column.field) is False for text in texts)]
        results = reported(runner(Task(model, scratch, "score", kept), groups), groups)
        return write_stream(path, _as_tables(results, integers), _OUTPUT_GROUP_BYTES, compression="zstd")


def _as_tables(results: Iterator[Result], integers: list[str]) -> Iterator[pa.Table]:
    """All with the first one's types."""
    schema = None
    for result in results:
        table = pa.table(result | {name: result[name].cast(pa.int64()) for name in integers})
        schema = schema or table.schema
        try:
            yield table.cast(schema)
        except pa.ArrowException as error:
            raise InputError(f"--keep: a column's type differs between files ({error}). Leave it out.") from None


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
