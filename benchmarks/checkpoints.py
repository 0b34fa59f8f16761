"""What checkpoints cost in bytes and in speed: `python -m benchmarks.checkpoints`. One rank, without Ray."""

import argparse
import statistics
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch

from app.collectives import World
from app.config import build_config
from app.tracking.events import Saved
from app.training.checkpointing import Host
from app.training.job import prepare_job
from app.training.rank import run_job
from benchmarks import workload


def train(tree, folder, *overrides):
    """The run's saves, and its summary."""
    events = []
    with tempfile.TemporaryDirectory(dir=folder) as run_dir:
        job = prepare_job(build_config(tree, [f"run.dir={run_dir}", *overrides]))
        run_job(job, World(), torch.device("cpu"), Host(events.append))
    return [event for event in events if isinstance(event, Saved)], events[-1]


def incremental(folder, rows=1_000_000):
    """Trains every row of a table, saves, trains a random hundredth of them, and saves again."""
    ids = np.concatenate([np.arange(rows), np.random.default_rng(0).choice(rows, rows // 100, replace=False)])
    pq.write_table(pa.table({"id": ids, "label": ids % 2}), folder / "sweep.parquet")
    tree = {
        "data": {"train": str(folder / "sweep.parquet"), "label": "label", "shuffle": False},
        "tables": {"table": {"dim": workload.DIM, "features": ["id"]}},
        "storage": {"cache_size": rows * workload.ROW_BYTES // 10},
        "model": {"options": {"top": [16]}},
        "train": {"batch_size": rows // 100},
    }
    (whole, change), _ = train(tree, folder, "checkpoint.every_steps=100")
    print(f"After 1% of the rows changed, a checkpoint wrote {change.new_bytes / whole.new_bytes:.2%} of the bytes.")


def overhead(folder, epochs, repeats):
    workload.write(folder / "clicks.parquet", 256 * workload.BATCH_SIZE)
    tree, ratios = workload.config(folder / "clicks.parquet", folder), []
    for _ in range(repeats):
        _, without = train(tree, folder, f"train.epochs={epochs}", "checkpoint.every_seconds=null")
        saves, saving = train(tree, folder, f"train.epochs={epochs}", "checkpoint.every_seconds=30")
        ratios.append(saving.samples_per_second / without.samples_per_second)
        each = ", ".join(f"{save.new_bytes / 2**20:.0f} MiB in {save.seconds:.1f} s" for save in saves[:-1])
        print(f"{saving.samples_per_second:,.0f} samples/s against {without.samples_per_second:,.0f}; saved {each}")
    print(f"With a checkpoint every 30 s, training ran at {statistics.median(ratios):.1%} of its rate without.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--scratch", default=".", help="a folder on the SSD to measure")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="benchmark-", dir=Path(options.scratch).resolve()) as scratch:
        incremental(Path(scratch))
        overhead(Path(scratch), options.epochs, options.repeats)
