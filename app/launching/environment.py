"""The environment variables that a run reads, and those that its workers get. It imports nothing heavy."""

import json
import os
from typing import Any


def job_config() -> dict[str, Any]:
    """Return the `runtime_env` and `metadata` of the Ray job that this process is, if it is one."""
    return json.loads(os.environ.get("RAY_JOB_CONFIG_JSON_ENV_VAR", "{}"))


def thread_settings() -> dict[str, str]:
    """Return the variables that OpenMP reads when torch is imported.

    Torch's threads spin just long enough to bridge two operators, then leave their cores to the pipeline.
    """
    chosen = {name: os.environ[name] for name in ("OMP_WAIT_POLICY", "GOMP_SPINCOUNT") if name in os.environ}
    return chosen or {"OMP_WAIT_POLICY": "passive", "GOMP_SPINCOUNT": "3000"}
