"""The memory and time of exporting and scoring with large tables: `python -m benchmarks.serving`."""

import argparse
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq

from app.checkpoint.archive import Archive
from app.checkpoint.folder import Folder
from app.checkpoint.manifest import Layer
from app.checkpoint.rowfile import encode_rows
from app.config import build_config
from app.distributed.process_group import World
from app.storage.layout import PRETRAINED, RowLayout
from app.storage.segment import checksums
from app.system.memory import lazy_zeros
from app.training.checkpointing import TrainerHooks
from app.training.job import prepare_job
from app.training.rank import run_job
from benchmarks.checkpoints import CPU
from benchmarks.workload import ROWS, Workload

_FILE_ROWS = 2**18


def make_run(workload, data, run_dir):
    """Trains a few steps, then puts a layer with every row under them, as if all had been pretrained."""
    run_job(
        prepare_job(build_config(workload.config(data, run_dir), ["train.max_steps=4"])), World(), CPU, TrainerHooks(id)
    )
    archive, layout, files = Archive(Folder(str(run_dir))), RowLayout(workload.dim, 1), []
    records, scratch = layout.blank(0, np.arange(_FILE_ROWS)), lazy_zeros((2**27,), np.uint8)
    records["weights"], records["step"] = (
        np.random.default_rng(0).normal(0, 0.05, (_FILE_ROWS, workload.dim)),
        PRETRAINED,
    )
    for table, rows in enumerate(workload.rows):
        for start in range(0, rows, _FILE_ROWS):
            part = records[: rows - start]
            part["table"], part["id"] = table, start + np.arange(len(part))
            part["checksum"] = checksums(part)
            file, content = encode_rows(f"files/000001-filler-{len(files)}.rows", part, layout, scratch)
            archive.folder.write(file.name, content)
            files.append(file)
    last = archive.latest()
    tables = {name: last.history.tables[name] | {"rows": rows} for name, rows in workload.tables.items()}
    layers = [Layer(1, files), *last.layers]
    archive.commit(replace(last, layers=layers, history=replace(last.history, tables=tables)), keep=1)


def measured(*command):
    """The peak resident memory in GB, and the seconds."""
    began, process, peak = time.monotonic(), subprocess.Popen([sys.executable, "-m", "app", *map(str, command)]), 0
    while process.poll() is None:
        with suppress(IndexError):
            peak = int(Path(f"/proc/{process.pid}/status").read_text().partition("VmHWM:")[2].split()[0]) * 1024
        time.sleep(0.1)
    if process.returncode:
        sys.exit(f"embank {command[0]} failed.")
    return peak / 1e9, time.monotonic() - began


def main(folder, gigabytes):
    workload = Workload(rows=tuple(min(rows, int((gigabytes * 1e9 / 256 - 4.2e6) / 5)) for rows in ROWS))
    data, rows = workload.write(folder / "clicks.parquet", 128), sum(workload.rows)
    make_run(workload, data, folder / "run")
    print(f"{rows * 256 / 1e9:.1f} GB of weights in {rows:,} rows, whose index is {12 * rows / 1e9:.2f} GB.")
    print("| command | peak memory, GB | seconds |\n| --- | --- | --- |")
    for name, command in {
        "export": ("export", folder / "run", folder / "export"),
        "predict, from the export": ("predict", folder / "export", data, folder / "a.parquet"),
        "predict, from the run": ("predict", folder / "run", data, folder / "b.parquet"),
    }.items():
        print("| {} | {:.2f} | {:.0f} |".format(name, *measured(*command, "--scratch", folder)), flush=True)
    if pq.read_table(folder / "a.parquet") != pq.read_table(folder / "b.parquet"):
        sys.exit("The run's and the export's scores differ.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gigabytes", type=float, default=10)
    parser.add_argument("--scratch", default=".", help="a folder with 3.5 times that free")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="benchmark-", dir=Path(options.scratch).resolve()) as scratch:
        main(Path(scratch), options.gigabytes)
