"""A small `embank.train` and `embank.predict`, beside their imports: `python -m benchmarks.first_result`."""

import argparse
import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

from app.data.examples.synthetic import demo_config, write_click_log

TARGET = 4
PROGRAMS = {
    "imports": "import torch, numba, mlflow, pyarrow",
    "train and predict": f"""
import embank
embank.train({str(demo_config())!r}, {{"cluster.workers": 1, "train.max_steps": 40}})
embank.predict("runs/demo", "data/demo/eval.parquet")
""",
}


def seconds_of(program, data):
    """Return the wall and CPU seconds of a program, run in a new folder, and so with a new MLflow database."""
    variables = os.environ | {"MLFLOW_DISABLE_TELEMETRY": "true", "PYTHONDONTWRITEBYTECODE": ""}
    with tempfile.TemporaryDirectory(dir=data.parent) as folder:
        Path(folder, "data").symlink_to(data)
        began, used = time.perf_counter(), sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
        done = subprocess.run(
            [sys.executable, "-c", program], cwd=folder, env=variables, capture_output=True, text=True
        )
        if done.returncode:
            sys.exit(done.stderr[-3000:])
        return time.perf_counter() - began, sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - used


def main(folder, repeats):
    write_click_log(folder / "data/demo")
    # The first turn compiles the kernels and the modules, if no run has.
    _, *turns = [[seconds_of(program, folder / "data") for program in PROGRAMS.values()] for _ in range(repeats + 1)]
    for at, clock in enumerate(("wall", "CPU")):
        imports, ours = (median(turn[program][at] for turn in turns) for program in range(2))
        print(f"{clock}: {ours:.1f} s against {imports:.1f} s, {ours / imports:.2f} times (target: under {TARGET})")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=5)
    with tempfile.TemporaryDirectory(prefix="benchmark-", dir=Path.cwd()) as scratch:
        main(Path(scratch), parser.parse_args().repeats)
