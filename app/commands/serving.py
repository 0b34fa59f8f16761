"""The commands that use a trained model."""

import enum
import json
import logging
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from ..errors import InputError
from .training import AsJson, Encoding, Model, Scratch

if TYPE_CHECKING:
    from ..checkpoint.manifest import Manifest
    from ..serving.batch.tasks import Runner
    from ..serving.trained import Trained
    from ..tracking.mlflow_model import LoggedRun

_LARGE_JOB_ROWS = 1_000_000
DataType = enum.StrEnum("DataType", ["float32", "float16", "int8"])
Out = Annotated[str, typer.Argument(help="A new folder.")]
Workers = Annotated[
    int | None,
    typer.Option(
        min=1, max=1024, help="Score on so many Ray actors. Default: one a node, for a large job on a cluster."
    ),
]

log = logging.getLogger(__name__)


def _location(text: str) -> str:
    from ..config.convert import to_location

    return to_location(text)


def _output(text: str) -> str:
    from ..launching.outputs import refuse_if_disposable

    if "://" not in (location := _location(text)):
        refuse_if_disposable("OUT", location, "/mnt/shared/models/first")
    return location


def _model(text: str) -> "Trained":
    from ..serving.trained import Trained

    return Trained.find(_location(text))


def _scratch(given: Path | None) -> Path:
    from ..serving.staging import default_scratch

    return (given or default_scratch()).absolute()


def _runner(workers: int | None) -> "Runner":
    from ..config.schema import ClusterConfig
    from ..serving.batch.tasks import score_here
    from ..workers.environment import configure_ray, joins_cluster

    def run(task: Any, groups: Sequence[Any]) -> Iterator[Any]:
        if workers is None and not (joins_cluster() and sum(group.rows for group in groups) >= _LARGE_JOB_ROWS):
            return score_here(task, groups)
        configure_ray(ClusterConfig())
        from ..workers.scoring import score_on_ray

        return score_on_ray(task, groups, workers)

    return run


def _logged_run(location: str, manifest: "Manifest", tracking_uri: str | None) -> "LoggedRun":
    from ..tracking.mlflow_model import LoggedRun

    stored = manifest.config.get("mlflow", {})
    uri = tracking_uri or stored.get("tracking_uri") or os.environ.get("MLFLOW_TRACKING_URI")
    if not uri:
        in_run = f"{location}/mlflow.db"
        uri = f"sqlite:///{in_run if os.path.exists(in_run) else os.path.abspath('mlflow.db')}"
    return LoggedRun(uri, stored.get("experiment", "embank"), manifest.run)


def evaluate(
    run: Model,
    data: Annotated[str | None, typer.Argument(help="Default: the run's data.eval or data.holdout.")] = None,
    as_json: AsJson = False,
    workers: Workers = None,
    scratch: Scratch = None,
    encoding: Encoding = None,
) -> None:
    """Show the metrics of a run's last checkpoint, or of an export."""
    from ..metrics.report import format_metrics
    from ..serving.batch import evaluation
    from ..serving.runtime.coverage import Coverage

    if encoding and not data:
        raise InputError("--encoding is for DATA, and the run's own data is read as in training. Give DATA too.")
    coverage, location = Coverage(), data and _location(data)
    metrics = evaluation.evaluate(_model(run), location, _scratch(scratch), _runner(workers), coverage, encoding)
    metrics["ids_with_row"] = coverage.shares
    print(
        json.dumps(metrics, indent=2) if as_json else f"Step {metrics['step']:,}: " + "\n".join(format_metrics(metrics))
    )


def predict(
    run: Model,
    data: Annotated[str, typer.Argument(help="A file, folder or glob. It needs no label.")],
    out: Annotated[str, typer.Argument(help="The file to write: Parquet, or .csv, .tsv or .jsonl.")],
    more: Annotated[list[str] | None, typer.Argument(hidden=True, metavar="COLUMN")] = None,
    keep: Annotated[list[str] | None, typer.Option(metavar="COLUMN ...", help="Columns to copy to the output.")] = None,
    workers: Workers = None,
    scratch: Scratch = None,
    encoding: Encoding = None,
) -> None:
    """Write each row's probability, in the column `score` and in the data's order."""
    if more and not keep:
        raise InputError(f"There are too many arguments: {' '.join(more):.200}. Put a glob in quotes.")
    from ..serving.batch import prediction

    columns = [*(keep or []), *(more or [])]
    rows = prediction.predict(
        _model(run), _location(data), _output(out), columns, _scratch(scratch), _runner(workers), encoding
    )
    log.info("Wrote %s scores to %s.", f"{rows:,}", out)


def export(
    run: Annotated[str, typer.Argument(help="A run's folder (run.dir), local or a URI.")],
    out: Out,
    since: Annotated[
        int | None, typer.Option(metavar="STEP", help="Only the changes since that step's export.")
    ] = None,
    dtype: Annotated[DataType, typer.Option(help="How the tables are stored.")] = DataType["float32"],
    data: Annotated[list[str] | None, typer.Option(help="Data whose string ids are to come back as strings.")] = None,
    log_model: Annotated[bool, typer.Option("--log-model", help="Log it to the run in MLflow.")] = False,
    register: Annotated[str | None, typer.Option(metavar="NAME", help="Log it, and register it under a name.")] = None,
    tracking_uri: Annotated[str | None, typer.Option(help="Default: the one that training took.")] = None,
    scratch: Scratch = None,
) -> None:
    """Write a model for serving, or the changes since an earlier export."""
    from ..serving.exports import writing
    from ..serving.staging import fetched

    model, logged = _model(run), None
    if (log_model or register) and model.manifest:
        if since is not None:
            raise InputError("A delta cannot score alone, so it cannot be logged. Remove --since, or do not log it.")
        logged = _logged_run(model.location, model.manifest, tracking_uri)
    precision: Any = dtype.value
    locations = list(map(_location, data or []))
    written = writing.export(model, _output(out), _scratch(scratch), precision, since, locations)
    if logged:
        with fetched(_location(out), _scratch(scratch)) as folder:
            log.info("Logged to MLflow as %s", logged.log_model(folder, written.step, register))


def apply(
    exports: Annotated[
        list[str], typer.Argument(metavar="EXPORT DELTA...", help="An export, then its deltas in order.")
    ],
    out: Out,
    scratch: Scratch = None,
) -> None:
    """Merge deltas into the export that they follow, as a new export."""
    if len(exports) < 2:
        raise InputError("Give an export, at least one delta, and the folder to write.")
    from ..serving.exports import writing

    writing.apply(list(map(_location, exports)), _output(out), _scratch(scratch))


def import_torchrec(
    source: Annotated[Path, typer.Argument(help="A saved state dict, or a torch.distributed.checkpoint folder.")],
    out: Out,
    scratch: Scratch = None,
) -> None:
    """Write TorchRec's tables as files for `init_from`, and print their settings."""
    import yaml

    from ..serving.torchrec.tables import import_tables

    tables = import_tables(source, _output(out), _scratch(scratch))
    print("# Add each table's features.\n" + yaml.safe_dump({"tables": tables}, sort_keys=False), end="")


def export_torchrec(
    run: Model,
    out: Annotated[str, typer.Argument(help="A new .pt file, or a new torch.distributed.checkpoint folder.")],
    prefix: Annotated[str, typer.Option(help="What comes before `embedding_bags` in the keys.")] = "",
    scratch: Scratch = None,
) -> None:
    """Write the tables as an EmbeddingBagCollection's state dict."""
    from ..serving.output_places import check_folder_output
    from ..serving.torchrec.tables import export_tables

    model, location, spare = _model(run), _output(out), _scratch(scratch)
    check_folder_output(location, model)
    prefix = prefix and prefix.removesuffix(".") + "."
    model.while_pinned(lambda pinned: export_tables(pinned, location, prefix, spare), spare)
    log.info("Wrote %s.", out)
