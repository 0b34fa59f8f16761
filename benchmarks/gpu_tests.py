"""Runs the tests that need a GPU, in several processes at once."""

import os
import re
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).parents[1]
_HAS_GPU_TESTS = re.compile(r"mark\.gpu|ON_GPU|def test_\w+\([^)]*\bdevice\b")
_NO_TESTS = 5  # pytest's exit status


def files_with_gpu_tests():
    """Other files may import packages that a bare machine lacks, so pytest is not given them."""
    return sorted(path for path in ROOT.glob("tests/**/test_*.py") if _HAS_GPU_TESTS.search(path.read_text()))


def run_gpu_tests(folder, processes, seconds):
    """Print each process's failures, skips and totals. Return whether all passed, within so many seconds."""
    command = [sys.executable, "-m", "pytest", "-p", "tests.support.parts", "-p", "no:cacheprovider", "-m", "gpu"]
    command += ["-q", "-rfEs", "--tb=short", "--disable-warnings", "--durations=3", "--continue-on-collection-errors"]
    variables, deadline, running = os.environ | {"OMP_NUM_THREADS": "1"}, time.monotonic() + seconds, {}
    for part in range(processes):
        own = [f"--part={part}/{processes}", f"--basetemp={folder}/tests-{part}", *files_with_gpu_tests()]
        with (log := folder / f"tests-{part}.log").open("w") as output:
            running[log] = subprocess.Popen(command + own, cwd=ROOT, env=variables, stdout=output, stderr=output)
    for log, process in running.items():
        try:
            process.wait(max(deadline - time.monotonic(), 0))
            print(log.read_text(), flush=True)
        except subprocess.TimeoutExpired:
            process.kill()
            process.wait()
            print(f"{log.read_text()}\nThese tests did not end within {seconds} s.", flush=True)
    return all(process.returncode in (0, _NO_TESTS) for process in running.values())
