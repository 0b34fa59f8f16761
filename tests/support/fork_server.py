"""Runs a Python program in a fork of a process that has imported the libraries, which saves seconds each time.

The server imports none of Embank, so each program still starts from nothing and ends as a process does. Run as a
script, it reads a request from each line of its input, and answers with the program's exit status.
"""

import atexit
import functools
import gc
import json
import os
import runpy
import signal
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

_ONE_AT_A_TIME = threading.Lock()


def run_forked(arguments, cwd, environment):
    """Run `python SCRIPT ...` or `python -m MODULE ...`, given what follows `python`.

    Return what `subprocess.run` would, with the output as text. Its `modules` are those that the program had imported
    at its end, the server's included.
    """
    with _ONE_AT_A_TIME, tempfile.TemporaryDirectory() as folder:
        server, outputs = _server(), [Path(folder, name) for name in ("stdout", "stderr", "modules")]
        try:
            print(json.dumps([arguments, cwd, environment, outputs], default=str), file=server.stdin, flush=True)
            status = int(server.stdout.readline())
        except BaseException:  # Such as the test's time limit. The next test gets a new server.
            _server.cache_clear()
            os.killpg(server.pid, signal.SIGKILL)
            raise
        stdout, stderr, modules = (path.read_text() if path.exists() else "" for path in outputs)
    done = subprocess.CompletedProcess(arguments, status, stdout, stderr)
    done.modules = set(modules.split())
    return done


@functools.cache
def _server():
    command, pipe = [sys.executable, "-P", __file__], subprocess.PIPE
    server = subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, process_group=0)
    atexit.register(server.communicate)
    return server


def _import_libraries():
    os.environ.setdefault("MLFLOW_LOGGING_LEVEL", "WARNING")  # As Embank does before it imports MLflow.
    import mlflow.pyfunc  # noqa: F401
    import numba
    import pyarrow.parquet  # noqa: F401
    import torch  # noqa: F401

    numba.njit(lambda: 0)()  # Its first call loads most of it.
    gc.freeze()


def _serve():
    """Answer requests until the input ends. It returns only in a fork, with the request that is that fork's."""
    for line in sys.stdin:
        if (child := os.fork()) == 0:
            return json.loads(line)
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
    os._exit(0)


def _run_program(arguments, cwd, environment, outputs):
    stdout, stderr, modules = outputs
    for descriptor, path in enumerate([os.devnull, stdout, stderr]):
        with open(path, "w" if descriptor else "r") as file:
            os.dup2(file.fileno(), descriptor)
    atexit.register(lambda: Path(modules).write_text(" ".join(sys.modules)))
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(environment)
    tempfile.tempdir = None  # It follows TMPDIR anew.
    sys.argv = list(map(str, arguments))
    if sys.argv[0] == "-m":
        del sys.argv[0]
        sys.path.insert(0, cwd)
        runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
    else:
        runpy.run_path(sys.argv[0], run_name="__main__")


if __name__ == "__main__":
    _import_libraries()
    _run_program(*_serve())
