"""`embank plan` beside the runs that it predicts: `python -m benchmarks.planner`. Ranks are threads, without Ray."""

import argparse
import os
import tempfile
import threading
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch
import yaml

from app.checkpoint.inspection import inspect_run
from app.config import build_config
from app.planning.report import plan_run
from app.tracking.events import hit_rate
from app.training.checkpointing import TrainerHooks
from app.training.job import prepare_job
from app.training.rank import open_trainer
from benchmarks.workload import Workload
from tests.support.ranks import on_threads

SMALL_MODEL = "model.options={bottom: [8], top: []}"  # The dense model changes nothing that is predicted.


def watch_disk(folder, done, peak):
    while not done.wait(0.05):
        with suppress(OSError):
            peak[0] = max(peak[0], sum(map(os.path.getsize, folder.glob("*/*.segment"))))


def run(config):
    """The tables' counters, each shard's counters, and the most bytes under `storage.dir`."""
    job, done, peak = prepare_job(config), threading.Event(), [0]

    def train(world):
        with open_trainer(job, world, torch.device("cpu"), TrainerHooks(lambda event: None)) as trainer:
            trainer.train()
            return trainer.meter.history().tables, trainer.shard.counters().sum(axis=1)

    threading.Thread(target=watch_disk, args=(Path(config.storage.dir), done, peak)).start()
    try:
        results = on_threads(config.cluster.max_workers, train)
    finally:
        done.set()
    return results[0][0], np.array([counters for _, counters in results]), peak[0]


def compare(name, tree, folder, *overrides):
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        config = build_config(tree, [f"run.dir={scratch}/run", f"storage.dir={scratch}/ssd", SMALL_MODEL, *overrides])
        plan, (tables, shards, ssd) = plan_run(config), run(config)
        disk = sum(table["bytes"] for table in inspect_run(config.run_dir, verify=False)["tables"].values())
    hits = hit_rate({key: sum(counts[key] for counts in tables.values()) for key in ("cache_hits", "cache_misses")})
    worst = max(abs(plan["tables"][table]["hit_rate"] - hit_rate(counts)) for table, counts in tables.items())
    lookups, rows = shards[:, 1], shards[:, 2] + shards[:, 3]
    print(
        f"| {name} | {plan['hit_rate']:.1%} | {hits:.1%} | {100 * worst:.1f} | {plan['disk_bytes'] / disk:.2f} | "
        f"{plan['ssd_bytes'] / ssd if ssd else float('nan'):.2f} | "
        f"{lookups.max() / lookups.mean():.2f}, {rows.max() / rows.mean():.2f} |",
        flush=True,
    )


def main(folder, steps, movielens):
    print("| run | hit rate, predicted | measured | worst table, points | disk | SSD | busiest shard: lookups, rows |")
    print("| --- | --- | --- | --- | --- | --- | --- |")
    if movielens:
        tree = yaml.safe_load((Path(__file__).parents[1] / "configs/movielens.yaml").read_text())
        tree["data"] |= {"train": str(movielens / "train.parquet"), "eval": []}
        compare("MovieLens", tree, folder)
        compare("MovieLens, unshuffled, 2 epochs", tree, folder, "data.shuffle=false", "train.epochs=2")
    for skew, workers, chunk in ((1.2, 4, 0), (1.05, 1, "64MiB")):
        (workload := Workload(skew=skew)).write(folder / "clicks.parquet", steps)
        tree = workload.config(folder / "clicks.parquet", folder, workers, cached=0.1)
        name = f"Skew {skew}, {workers} shard(s), {'bulk' if chunk else 'lazy'} init"
        compare(name, tree, folder, f"storage.bulk_init_chunk_size={chunk}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=400)
    parser.add_argument("--movielens", type=Path, help="the folder that `embank movielens` wrote")
    parser.add_argument("--scratch", default=".")
    options = parser.parse_args()
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory(prefix="benchmark-", dir=Path(options.scratch).resolve()) as scratch:
        main(Path(scratch), options.steps, options.movielens and options.movielens.resolve())
