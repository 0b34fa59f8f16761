"""Writes `summary.json`."""

import dataclasses
import json
from pathlib import Path

from app.errors import StorageError
from app.tracking.events import Summary

VERSION = 1


def write_summary(run_dir: str, summary: Summary, mlflow_run_id: str | None) -> Path:
    path = Path(run_dir, "summary.json")
    fields = {"version": VERSION, **dataclasses.asdict(summary), "mlflow_run_id": mlflow_run_id}
    try:
        unfinished = path.with_suffix(".json.partial")
        unfinished.write_text(json.dumps(fields, indent=2) + "\n")
        unfinished.replace(path)
    except OSError as error:
        raise StorageError(f"Cannot write {path}: {error.strerror}. Check the disk that holds run.dir.") from None
    return path
