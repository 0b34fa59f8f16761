"""Reading each format on one core, beside the training rate, and its memory: `python -m benchmarks.reading`."""

import argparse
import gzip
import json
import os
import shutil
import sys
import tempfile
import time
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet as pq
from pyarrow import feather, orc

from app.config import build_config
from app.data.dataset import open_dataset
from app.data.reader import Reader
from app.distributed.process_group import ProcessGroup, World
from benchmarks import checkpoints
from benchmarks.runs import python
from benchmarks.throughput import MAIN, NARROW

WORKLOADS = {"main": MAIN, "narrow": NARROW}


def write_csv(table, path):
    """With the ids of a bag joined by bars."""
    joined = [pc.binary_join(x.cast(pa.list_(pa.string())), "|") if pa.types.is_list(x.type) else x for x in table]
    pyarrow.csv.write_csv(pa.table(joined, names=table.column_names), path)


def write_gzip(table, path):
    write_csv(table, plain := path.with_suffix(""))
    with plain.open("rb") as source, gzip.open(path, "wb", compresslevel=1) as target:
        shutil.copyfileobj(source, target)


def write_json_lines(table, path):
    with path.open("w") as file:
        file.writelines(json.dumps(row) + "\n" for batch in table.to_batches(4096) for row in batch.to_pylist())


WRITERS = {
    "Parquet": ("parquet", lambda table, path: pq.write_table(table, path, row_group_size=2**14)),
    "Parquet, one row group": ("parquet", lambda table, path: pq.write_table(table, path, row_group_size=len(table))),
    "Arrow IPC": ("arrow", feather.write_feather),
    "ORC": ("orc", orc.write_table),
    "CSV": ("csv", write_csv),
    "CSV, gzip": ("csv.gz", write_gzip),
    "JSON Lines": ("jsonl", write_json_lines),
}


def read(path, shape):
    """In a process of its own: the seconds to open and convert, those of an epoch, and the peak memory."""
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    with tempfile.TemporaryDirectory(dir=path.parent) as run_dir:
        config = build_config(WORKLOADS[shape].config(path, run_dir), ["data.list_separator='|'"])
        began = time.perf_counter()
        dataset = open_dataset(config, [str(path)])
        opened = time.perf_counter()
        sum(1 for _ in Reader(dataset.config, dataset.train, ProcessGroup(World(), "read"), training=True))
        ended = time.perf_counter()
    status = Path("/proc/self/status").read_text()
    return opened - began, ended - opened, int(status.partition("VmHWM:")[2].split()[0]) / 2**10


def measure(table, name, shape, folder):
    ending, write = WRITERS[name]
    write(table, path := folder / f"rows.{ending}")
    result = json.loads(python("benchmarks.reading", "--read", path, shape))
    path.unlink()
    return result


def main(folder, steps):
    table = pq.read_table(data := MAIN.write(folder / "clicks.parquet", steps))
    training = checkpoints.train(MAIN.config(data, folder), folder)[-1].samples_per_second
    print(f"Training, all cached and on all cores: {training:,.0f} samples/s.\n")
    print("| format | converting, samples/s | reading, samples/s | reading to training |\n| --- | --- | --- | --- |")
    for name in WRITERS:
        opening, epoch, _ = measure(table, name, "main", folder)
        converting = "" if "Parquet" in name else f"{len(table) / opening:,.0f}"
        print(
            f"| {name} | {converting} | {len(table) / epoch:,.0f} | {len(table) / epoch / training:.1f} |", flush=True
        )
    table = pq.read_table(NARROW.write(data, 2**10))
    print(f"\n| peak MiB | {len(table):,} samples | 10 times as many |\n| --- | --- | --- |")
    for name in ("Parquet", "Parquet, one row group", "CSV"):
        peaks = (measure(pa.concat_tables([table] * times), name, "narrow", folder)[2] for times in (1, 10))
        print(f"| {name} | {' | '.join(f'{peak:,.0f}' for peak in peaks)} |", flush=True)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--read"]:
        sys.exit(print(json.dumps(read(Path(sys.argv[2]), sys.argv[3]))))
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=96)
    parser.add_argument("--scratch", default=".")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="benchmark-", dir=Path(options.scratch).resolve()) as scratch:
        main(Path(scratch), options.steps)
