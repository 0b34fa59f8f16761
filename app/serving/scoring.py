"""`embank predict` and `embank eval`: scores files, here or on a cluster, and keeps their order."""

import logging
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from app.background import Background
from app.checkpoint.resumable import find_again
from app.collectives import Channel, World
from app.config import Config
from app.config.fields import Location
from app.data.columns import Column
from app.data.conversion import FOLDER
from app.data.dataset import open_dataset, open_to_score
from app.data.decode import Decoder, Purpose
from app.data.discovery import list_files
from app.data.files import GroupReader
from app.data.groups import RowGroup
from app.data.selection import BadRows
from app.errors import InputError
from app.filesystems import locate
from app.metrics.report import Metrics
from app.serving.scorer import Scorer, require_whole, score_columns
from app.serving.staging import staged
from app.serving.trained import Trained
from app.storage.scratch import scratch_folder
from app.uris import is_uri

Result = dict[str, Any]
"""Columns of one length."""
_OUTPUT_GROUP_ROWS, _OUTPUT_GROUP_BYTES, _LINE_SECONDS = 2**20, 2**26, 10

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Task:
    """What any process needs in order to score some of the row groups."""

    model: Trained
    scratch: Path
    purpose: Purpose
    kept: Sequence[Column] = ()

    @contextmanager
    def scorer(self) -> Iterator[Callable[[Sequence[RowGroup]], Iterator[Result]]]:
        self.model.find_user_model()
        with self.model.as_export(self.scratch) as (folder, _):
            scorer = Scorer(folder)
            decoder = Decoder(scorer.config, self.purpose)
            reader = GroupReader([*decoder.columns, *self.kept])

            def score(groups: Sequence[RowGroup]) -> Iterator[Result]:
                pieces = ((x, decoder.decode(x)) for group in groups for x in reader.pieces(group))
                with closing(Background(pieces, 2, "decode")) as decoded:
                    for records, batch in decoded:
                        logits = scorer.logits(batch)
                        if self.purpose == "score":
                            yield {column.name: records[column] for column in self.kept} | scorer.scores(logits)
                        else:
                            yield {"logits": logits} | {x: getattr(batch, x) for x in ("labels", "weights", "groups")}

            yield score


Runner = Callable[[Task, Sequence[RowGroup]], Iterator[Result]]


def score_here(task: Task, groups: Sequence[RowGroup]) -> Iterator[Result]:
    with task.scorer() as score:
        yield from score(groups)


def predict(model: Trained, data: str, out: str, keep: Sequence[str], scratch: Path, runner: Runner) -> int:
    """Returns how many rows it wrote."""
    require_whole(model.description, model.location)
    config, kept = model.description.config, [Column(name, "--keep", "raw") for name in dict.fromkeys(keep)]
    for name in dict(score_columns(config.data.labels)).keys() & keep:
        raise InputError(f"--keep names {name!r}, which is also the output's column. Leave it out.")
    if out in list_files("DATA", [data]) or Path(out).is_dir():
        raise InputError(f"{out} is a folder, or a part of the data. Give another file to write the scores to.")
    with _folder_beside(out) as root, staged(out, scratch) as path:
        groups, _ = open_to_score(config, "DATA", [data], "score", root, BadRows(0), kept)
        # Text has no types, but ids that are kept for a join should come back as the integers that they are.
        texts = [group.copy.integer_fields if group.copy else {} for group in groups]
        integers = [column.name for column in kept if all(text.get(column.field) is False for text in texts)]
        _write(_reported(runner(Task(model, scratch, "score", kept), groups), groups), integers, path)
    return sum(group.rows for group in groups)


def _write(results: Iterator[Result], integers: list[str], path: Path) -> None:
    def tables() -> Iterator[pa.Table]:
        schema = None
        for result in results:
            table = pa.table(result | {name: result[name].cast(pa.int64()) for name in integers})
            try:
                yield table.cast(schema := schema or table.schema)
            except pa.ArrowException as error:
                raise InputError(f"--keep: a column's type differs between files ({error}). Leave it out.") from None

    waiting, rows, size = [next(pieces := tables())], 0, 0
    with pq.ParquetWriter(path, waiting[0].schema, compression="zstd") as writer:
        for table in pieces:
            if (rows := rows + len(table)) > _OUTPUT_GROUP_ROWS or (size := size + table.nbytes) > _OUTPUT_GROUP_BYTES:
                writer.write_table(pa.concat_tables(waiting))
                waiting, rows, size = [], 0, 0
            waiting.append(table)
        writer.write_table(pa.concat_tables(waiting))


def evaluate(model: Trained, data: str | None, scratch: Path, runner: Runner) -> dict[str, Any]:
    require_whole(model.description, model.location)
    config, trained_with = model.description.config, model.manifest.config.get("data", {}) if model.manifest else {}
    config = replace(config, data=replace(config.data, max_bad_rows=trained_with.get("max_bad_rows", 0)))
    with scratch_folder(scratch) as folder:
        if locations := [data] if data else trained_with.get("eval"):
            bad = BadRows(config.data.max_bad_rows)
            groups, _ = open_to_score(config, "DATA" if data else "data.eval", locations, "eval", str(folder), bad)
            bad.report()
        elif not (groups := _held_out(model, config) if trained_with.get("holdout") else []):
            raise InputError(f"{model.location} names no data to evaluate on. Give DATA.")
        metrics = Metrics(config.data, Channel(World(), "metrics"), folder)
        for result in _reported(runner(Task(model, scratch, "eval"), groups), groups):
            metrics.add(**result)
        return metrics.compute() | {"step": model.description.step}


def _held_out(model: Trained, config: Config) -> list[RowGroup]:
    assert model.manifest is not None
    stored = model.manifest.config
    data = replace(config.data, **{key: stored["data"][key] for key in ("train", "holdout", "row_group_rows")})
    config = replace(
        config, data=data, run=replace(config.run, dir=Location(model.location), seed=stored["run"]["seed"])
    )
    paths = find_again(model.manifest.data, list_files("data.train", data.train), model.location)
    return open_dataset(config, paths, config.fitted).eval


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


def _reported(results: Iterator[Result], groups: Sequence[RowGroup]) -> Iterator[Result]:
    total, done, said = sum(group.rows for group in groups), 0, time.monotonic()
    for result in results:
        yield result
        done += len(next(iter(result.values())))
        if time.monotonic() - said > _LINE_SECONDS:
            log.info("Scored %s of %s rows.", f"{done:,}", f"{total:,}")
            said = time.monotonic()
