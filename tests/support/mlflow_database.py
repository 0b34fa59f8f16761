"""An empty MLflow database. MLflow takes seconds to make its tables, so each test process does that once."""

import functools
import tempfile
from pathlib import Path

from mlflow import MlflowClient

from app.tracking.mlflow_run import configure_client


@functools.cache
def _empty_database():
    configure_client()
    with tempfile.TemporaryDirectory() as folder:
        MlflowClient(f"sqlite:///{folder}/mlflow.db").search_experiments()
        return Path(folder, "mlflow.db").read_bytes()


def empty_database(path):
    """Write one to the path, and return its tracking URI."""
    Path(path).write_bytes(_empty_database())
    return f"sqlite:///{path}"
