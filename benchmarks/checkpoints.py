"""What checkpoints cost in bytes and in speed: `python -m benchmarks.checkpoints`.

One rank, without Ray. Set OMP_WAIT_POLICY=passive and GOMP_SPINCOUNT=3000, as Ray's workers have them.
"""

import argparse
import statistics
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch

from app.config import build_config
from app.distributed.process_group import World
from app.tracking.events import Progress, Saved
from app.training.checkpointing import TrainerHooks
from app.training.job import prepare_job
from app.training.rank import run_job
from benchmarks.workload import Workload

CPU, workload = torch.device("cpu"), Workload()


def train(tree, folder, *overrides, device=CPU):
    """The run's events. The last is its summary."""
    events = []
    with tempfile.TemporaryDirectory(dir=folder) as run_dir:
        job = prepare_job(build_config(tree, [f"run.dir={run_dir}", *overrides]))
        run_job(job, World(), device, TrainerHooks(events.append))
    return events


def saves_in(events):
    return [event for event in events if isinstance(event, Saved)]


def seconds_lost(events, save, margin=5):
    """How much longer a save's steps took than those just around them, which a drift in speed hits alike."""
    steps, times = np.array([(event.step, event.seconds) for event in events if isinstance(event, Progress)]).T
    start = times[steps == save.step][0]
    stop = start + save.seconds + 1
    before, first, last, after = np.interp([start - margin, start, stop, stop + margin], times, steps)
    return (stop - start) - (last - first) / ((first - before + after - last) / (2 * margin))


def incremental(folder, rows=1_000_000):
    """Trains every row of a table, saves, trains a random hundredth of them, and saves again."""
    ids = np.concatenate([np.arange(rows), np.random.default_rng(0).choice(rows, rows // 100, replace=False)])
    pq.write_table(pa.table({"id": ids, "label": ids % 2}), folder / "sweep.parquet")
    tree = {
        "data": {"train": str(folder / "sweep.parquet"), "label": "label", "shuffle": False},
        "tables": {"table": {"dim": workload.dim, "features": ["id"]}},
        "storage": {"cache_size": rows * workload.row_bytes // 10},
        "model": {"options": {"top": [16]}},
        "train": {"batch_size": rows // 100},
    }
    whole, change = saves_in(train(tree, folder, "checkpoint.every_steps=100"))
    print(f"After 1% of the rows changed, a checkpoint wrote {change.new_bytes / whole.new_bytes:.2%} of the bytes.")


def overhead(folder, epochs, repeats):
    workload.write(folder / "clicks.parquet", 256)
    tree, ratios, lost = workload.config(folder / "clicks.parquet", folder), [], []
    for _ in range(repeats):
        plain, saving = (
            train(tree, folder, f"train.epochs={epochs}", "mlflow.every_seconds=0", f"checkpoint.every_seconds={every}")
            for every in ("null", 30)
        )
        rates = saving[-1].samples_per_second, plain[-1].samples_per_second
        ratios.append(rates[0] / rates[1])
        end = max(event.seconds for event in saving if isinstance(event, Progress))
        saves = [save for number, save in enumerate(saves_in(saving), 1) if 30 * number + save.seconds + 7 < end]
        lost += [seconds_lost(saving, save) for save in saves]
        each = ", ".join(f"{save.new_bytes / 2**20:.0f} MiB in {save.seconds:.1f} s" for save in saves)
        print(f"{rates[0]:,.0f} samples/s against {rates[1]:,.0f}; saved {each}", flush=True)
    print(f"With a checkpoint every 30 s, training ran at {statistics.median(ratios):.1%} of its rate without.")
    print(
        f"Beside the steps around it, a save cost {np.mean(lost):.2f} s, or {np.mean(lost) / 30:.1%}:",
        np.round(lost, 2),
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--scratch", default=".", help="a folder on the SSD to measure")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="benchmark-", dir=Path(options.scratch).resolve()) as scratch:
        incremental(Path(scratch))
        overhead(Path(scratch), options.epochs, options.repeats)
