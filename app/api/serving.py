"""`embank.evaluate`, `predict`, `export` and `load`: what can be done with a trained model.

Each imports what it needs inside `leaving_process_unchanged`, since some libraries change the process on import.
"""

import logging
import os
from collections.abc import Sequence
from contextlib import ExitStack, nullcontext
from typing import TYPE_CHECKING, Any, Literal, get_args, overload

from ..errors import InputError
from . import arguments
from .arguments import PathOrUri, Workers
from .loaded_model import LoadedModel
from .process_state import leaving_process_unchanged

if TYPE_CHECKING:
    import pyarrow as pa

    from ..data.decoding.decoder import Purpose
    from ..serving.trained import Trained
    from ..tracking.mlflow_model import LoggedRun

log = logging.getLogger(__name__)


def evaluate(
    run_or_export: PathOrUri,
    data: Any = None,
    *,
    workers: Workers = None,
    scratch: PathOrUri | None = None,
    encoding: str | None = None,
) -> dict[str, Any]:
    """Return the metrics of a run's last checkpoint, or of an export, as `embank eval --json` prints them.

    Args:
        run_or_export: A `run.dir` or an export's folder, local or a URI.
        data: A file, folder or glob, an Arrow table or dataset, a pandas or Polars frame, or a `ray.data.Dataset`.
            By default it is the run's `data.eval` or `data.holdout`.
        workers: Score on this many Ray actors. "auto" takes one a node, for a large job on a cluster. By default Ray
            is not used.
        scratch: A local folder for temporary files. By default it is TMPDIR or /var/tmp.
        encoding: That of `data`'s text files, in place of the model's `data.encoding`.

    Returns:
        `auc`, `logloss` and the other metrics, with `samples`, the model's `step`, and in `ids_with_row` each table's
        share of ids that have a row.

    Raises:
        InputError: The model, the data or an argument is wrong.

    Example:
        >>> embank.evaluate("runs/shop", frame)["auc"]
    """
    if encoding and data is None:
        raise InputError("--encoding is for DATA, and the run's own data is read as in training. Give DATA too.")
    with leaving_process_unchanged():
        from ..serving.batch import evaluation
        from ..serving.runtime.coverage import Coverage

        model, runner = arguments.find_model(run_or_export), arguments.runner_for(workers)
        spare, coverage, columns = arguments.scratch_path(scratch), Coverage(), _columns_read(model, "eval")
        with nullcontext() if data is None else arguments.data_location(data, columns, spare) as location:
            metrics = evaluation.evaluate(model, location, spare, runner, coverage, encoding)
        return metrics | {"ids_with_row": coverage.shares}


@overload
def predict(
    run_or_export: PathOrUri,
    data: Any,
    out: None = None,
    *,
    keep: Sequence[str] = (),
    workers: Workers = None,
    scratch: PathOrUri | None = None,
    encoding: str | None = None,
) -> "pa.Table": ...


@overload
def predict(
    run_or_export: PathOrUri,
    data: Any,
    out: PathOrUri,
    *,
    keep: Sequence[str] = (),
    workers: Workers = None,
    scratch: PathOrUri | None = None,
    encoding: str | None = None,
) -> int: ...


def predict(
    run_or_export: PathOrUri,
    data: Any,
    out: PathOrUri | None = None,
    *,
    keep: Sequence[str] = (),
    workers: Workers = None,
    scratch: PathOrUri | None = None,
    encoding: str | None = None,
) -> "pa.Table | int":
    """Score each row of `data` with a run's last checkpoint, or with an export.

    Args:
        run_or_export: A `run.dir` or an export's folder, local or a URI.
        data: A file, folder or glob, an Arrow table or dataset, a pandas or Polars frame, or a `ray.data.Dataset`.
            It needs no label.
        out: A file to stream the scores to, in place of returning them: Parquet, or .csv, .tsv or .jsonl.
        keep: Columns of `data` to copy to the result, before the scores.
        workers: Score on this many Ray actors. "auto" takes one a node, for a large job on a cluster. By default Ray
            is not used.
        scratch: A local folder for temporary files. By default it is TMPDIR or /var/tmp.
        encoding: That of `data`'s text files, in place of the model's `data.encoding`.

    Returns:
        An Arrow table with one row for each input row, in order, and its probability in `score`. With several labels,
        that is the first one's, and each has a `score_LABEL`. With `out`, it is the number of rows written.

    Raises:
        InputError: The model, the data or an argument is wrong.

    Example:
        >>> frame["score"] = embank.predict("runs/shop", frame)["score"].to_numpy()
    """
    with leaving_process_unchanged():
        from ..serving.batch import prediction

        model, runner = arguments.find_model(run_or_export), arguments.runner_for(workers)
        kept, spare = arguments.column_names(keep, "keep"), arguments.scratch_path(scratch)
        target = None if out is None else arguments.output_location(out, "out")
        with arguments.data_location(data, [*_columns_read(model, "score"), *kept], spare) as location:
            if target is None:
                return prediction.predict_table(model, location, kept, spare, runner, encoding)
            return prediction.predict(model, location, target, kept, spare, runner, encoding)


def export(
    run: PathOrUri,
    folder: PathOrUri,
    *,
    since: int | None = None,
    dtype: Literal["float32", "float16", "int8"] = "float32",
    data: Any = None,
    log_model: bool = False,
    register: str | None = None,
    tracking_uri: str | None = None,
    scratch: PathOrUri | None = None,
) -> str | None:
    """Write a run's last checkpoint as a model for serving, which appears whole or not at all.

    Args:
        run: A `run.dir`, local or a URI.
        folder: A new folder, local or a URI.
        since: The step of an earlier export. Only the changes since then are written, for `embank apply`.
        dtype: How the tables are stored.
        data: A path or a frame, or a list of them. Ids that are strings there are stored as strings too.
        log_model: Also log the export to the run in MLflow.
        register: Log it, and add it to MLflow's registry as a version of the model of this name.
        tracking_uri: The MLflow to log to. By default it is the one that training took.
        scratch: A local folder for temporary files. By default it is TMPDIR or /var/tmp.

    Returns:
        The model's URI in MLflow, such as `models:/shop/1`, or None if it was not logged.

    Raises:
        InputError: The run or an argument is wrong, or `folder` is taken.

    Example:
        >>> embank.export("runs/shop", "models/shop", dtype="int8")
    """
    with leaving_process_unchanged(), ExitStack() as stack:
        from ..serving.exports import writing
        from ..serving.exports.description import Precision
        from ..serving.staging import fetched

        if dtype not in get_args(Precision):
            raise InputError(f"dtype is {dtype!r:.80}. Give one of {', '.join(map(repr, get_args(Precision)))}.")
        if since is not None and not arguments.is_count(since):
            raise InputError(f"since is {since!r:.80}. Give the step of an earlier export.")
        model, logged = arguments.find_model(run), None
        if (log_model or register) and model.manifest:
            if since is not None:
                raise InputError(
                    "A delta cannot score alone, so it cannot be logged. Remove --since, or do not log it."
                )
            logged = _logged_run(model, tracking_uri)
        target, spare = arguments.output_location(folder, "folder"), arguments.scratch_path(scratch)
        sources = [] if data is None else data if isinstance(data, list | tuple) else [data]
        columns = _columns_read(model, "score")
        locations = [stack.enter_context(arguments.data_location(source, columns, spare)) for source in sources]
        written = writing.export(model, target, spare, dtype, None if since is None else int(since), locations)
        if not logged:
            return None
        uri = logged.log_model(stack.enter_context(fetched(target, spare)), written.step, register)
        log.info("Logged to MLflow as %s", uri)
        return uri


def load(export_or_run: PathOrUri, *, scratch: PathOrUri | None = None) -> LoadedModel:
    """Open an export, or a run's last checkpoint, to read its rows and to score many small frames.

    A local export is read where it lies. A remote one is downloaded, and a run is exported, into `scratch`, where the
    files stay until the model is closed or collected.

    Args:
        export_or_run: An export's folder or a `run.dir`, local or a URI.
        scratch: A local folder for temporary files. By default it is TMPDIR or /var/tmp.

    Raises:
        InputError: The folder holds no whole model.

    Example:
        >>> vectors = embank.load("models/shop").rows("item", [7, "sku-9"])
    """
    with leaving_process_unchanged():
        return LoadedModel(arguments.find_model(export_or_run), arguments.scratch_path(scratch))


def _columns_read(model: "Trained", purpose: "Purpose") -> list[str]:
    from ..data.decoding.decoder import Decoder

    return [column.name for column in Decoder(model.description.config, purpose).columns]


def _logged_run(run: "Trained", tracking_uri: str | None) -> "LoggedRun":
    """Find the run in MLflow, by default in the one that training took."""
    from ..tracking.mlflow_model import LoggedRun

    assert run.manifest is not None
    stored = run.manifest.config.get("mlflow", {})
    uri = tracking_uri or stored.get("tracking_uri") or os.environ.get("MLFLOW_TRACKING_URI")
    if not uri:
        in_run = f"{run.location}/mlflow.db"
        uri = f"sqlite:///{in_run if os.path.exists(in_run) else os.path.abspath('mlflow.db')}"
    return LoggedRun(uri, stored.get("experiment", "embank"), run.manifest.run)
