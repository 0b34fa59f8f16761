"""Whole `embank train` runs beside TorchRec, on the same cores: `python -m benchmarks.throughput`."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

from benchmarks import workload


def run(*command):
    done = subprocess.run([sys.executable, "-m", *map(str, command)], capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{' '.join(map(str, command))} failed:\n{done.stderr[-3000:]}")
    return done.stdout


def torchrec(data, workers, threads):
    return float(run("benchmarks.torchrec_peer", data, workers, threads).split()[-1])


def embank(data, workers, cached):
    with tempfile.TemporaryDirectory(dir=data.parent) as folder:
        config = Path(folder, "run.yaml")
        config.write_text(json.dumps(workload.config(data, folder, workers, cached)))
        run("app", "train", config, "cluster.device=cpu")
        return json.loads(Path(folder, "summary.json").read_text())["samples_per_second"]


def cases(data):
    cores = len(os.sched_getaffinity(0))
    splits = [(workers, cores // workers) for workers in (1, 2, 4, 8, 16) if workers <= cores]
    for workers, threads in dict.fromkeys([(1, 1), *splits]):
        yield f"TorchRec, in memory, {workers} x {threads} threads", partial(torchrec, data, workers, threads)
    for label, cached in (("all rows cached", 1.0), ("a tenth cached", 0.1)):
        for workers, threads in splits:
            yield f"Embank, {label}, {workers} x {threads} threads", partial(embank, data, workers, cached)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=256)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--scratch", default=".", help="a folder on the SSD to measure")
    options = parser.parse_args()
    rates = {}
    with tempfile.TemporaryDirectory(prefix="benchmark-", dir=Path(options.scratch).resolve()) as folder:
        data = Path(folder, "clicks.parquet")
        workload.write(data, options.steps * workload.BATCH_SIZE)
        for _ in range(options.repeats):  # In turns, so that a drift in the machine's speed hits every case.
            for name, measure in cases(data):
                rates.setdefault(name, []).append(measure())
                print(f"{name}: {rates[name][-1]:,.0f}", file=sys.stderr)
    best = max(statistics.median(runs) for name, runs in rates.items() if name.startswith("TorchRec"))
    print("| set-up (workers x threads) | samples/s, median | range | to TorchRec's best |\n| --- | --- | --- | --- |")
    for name, runs in rates.items():
        median = statistics.median(runs)
        print(f"| {name} | {median:,.0f} | {min(runs):,.0f} to {max(runs):,.0f} | {median / best:.2f} |")


if __name__ == "__main__":
    main()
