"""Runs the GPU tests, and measures training on one GPU beside plain PyTorch and TorchRec: `python -m benchmarks.gpu`.

It needs only torch, Triton, numba, Arrow, PyYAML and pytest. It fails if a test fails, or if a kernel falls back.
"""

import argparse
import dataclasses
import importlib.util
import json
import os
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import pyarrow.parquet as pq
import torch

from app.config import build_config
from app.distributed.process_group import World
from app.launching.machine import local_threads
from app.models.dlrm import DLRM
from app.system.background import in_background
from app.system.memory import keep_freed_memory
from app.tracking.events import Progress, summed
from app.training.checkpointing import TrainerHooks
from app.training.job import prepare_job
from app.training.rank import run_job
from benchmarks.gpu_tests import ROOT, run_gpu_tests
from benchmarks.workload import DENSE, TOP, WARM_UP, Workload

FULL = Workload(batch_size=8192)
TINY = Workload(rows=(2000, 50), hot=(3, 1), dim=8, batch_size=32, skew=1.05)
CASES = {"all cached": 1, "a tenth cached": 0.1}
TIMED_EPOCHS, TRACED_STEPS = 3, 8
_TEST_SECONDS, _TORCHREC_SECONDS = 270, 90
_DEVICE_WORK = ("kernel", "gpu_memcpy", "gpu_memset")


@dataclass
class Measured:
    """One run of Embank. Times are seconds a step."""

    rate: float
    step: float
    device: float | None
    """How long the device worked, if the trace shows it."""
    stages: dict[str, float]
    """The training thread's time in each stage, or waiting for it."""
    threads: dict[str, float]
    """The CPU time of the threads of each name."""
    misses: float
    """Rows a sample that were not on the device."""


def plain_pytorch(workload, path, device):
    """`EmbeddingBag` with sparse gradients and Adagrad. Tables and batches are on the device beforehand."""
    data, names, size = pq.read_table(path), list(workload.tables), workload.batch_size
    tables = [
        torch.nn.EmbeddingBag(rows, workload.dim, mode="sum", sparse=True, device=device) for rows in workload.rows
    ]
    for table in tables:
        torch.nn.init.uniform_(table.weight, -0.05, 0.05)
    model = DLRM(len(DENSE), dict.fromkeys(names, workload.dim), workload.bottom, TOP).to(device)
    optimizers = torch.optim.Adagrad([table.weight for table in tables], 0.05), torch.optim.Adam(model.parameters())
    ids = [
        torch.tensor(data[name].combine_chunks().flatten().to_numpy()).view(len(data), -1).to(device) for name in names
    ]
    dense = torch.stack([torch.tensor(data[name].to_numpy()) for name in DENSE], dim=1).to(device)
    labels = torch.tensor(data["label"].to_numpy()).float().to(device)
    for step, start in enumerate(range(0, len(data), size)):
        if step == WARM_UP:
            labels[0].item()  # Waits for the device.
            began = time.perf_counter()
        batch = slice(start, start + size)
        pooled = {name: table(bags[batch]) for name, table, bags in zip(names, tables, ids, strict=True)}
        torch.nn.functional.binary_cross_entropy_with_logits(model(dense[batch], pooled), labels[batch]).backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    labels[0].item()
    return (len(data) - WARM_UP * size) / (time.perf_counter() - began)


def torchrec(workload, path, device):
    shape = json.dumps(dataclasses.asdict(workload))
    command = [sys.executable, "-m", "benchmarks.torchrec_peer", path, shape, "1", "4", device.type]
    done = subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, check=True, timeout=_TORCHREC_SECONDS)
    return float(done.stdout.split()[-1])


def embank(workload, path, steps, cached, device, trace):
    """Train from the Parquet file, whose `steps` are one epoch.

    The first epoch compiles the kernels and fills the caches. The next ones are timed. The last is traced, since the
    profiler slows the host.
    """
    timed, reports = range(steps, steps * (1 + TIMED_EPOCHS) + 1), []

    def note(event):
        if isinstance(event, Progress) and event.step in timed:
            reports.append((event, thread_seconds()))

    with tempfile.TemporaryDirectory(dir=path.parent) as run_dir:
        settings = {
            "storage.bulk_init_chunk_size": 0,
            "storage.host_cache_size": 2 * sum(workload.rows) * workload.row_bytes if cached < 1 else 0,
            "train.epochs": TIMED_EPOCHS + 2,
            "checkpoint.every_seconds": "null",
            "mlflow.every_seconds": 0.05 if device.type == "cuda" else 0,  # How often progress is reported.
            "trace.after_steps": timed[-1],
            "trace.steps": TRACED_STEPS,
        }
        config = build_config(workload.config(path, run_dir, cached=cached), [f"{k}={x}" for k, x in settings.items()])
        torch.set_num_threads(local_threads(config.cluster) if device.type == "cuda" else 1)
        run_job(prepare_job(config), World(), device, TrainerHooks(note))
        shutil.move(next(Path(run_dir, "traces").iterdir()), trace)

    (first, cpu_before), (last, cpu_after) = reports[0], reports[-1]
    count, seconds, samples = last.step - first.step, last.seconds - first.seconds, last.samples - first.samples
    threads = Counter()
    for (name, number), spent in cpu_after.items():
        threads[name] += (spent - cpu_before.get((name, number), 0)) / count
    return Measured(
        rate=samples / seconds,
        step=seconds / count,
        device=busy_seconds(json.loads(trace.read_text())["traceEvents"]) / TRACED_STEPS or None,
        stages={stage: (spent - first.times[0][stage]) / count for stage, spent in last.times[0].items()},
        threads=threads,
        misses=(summed(last.tables)["cache_misses"] - summed(first.tables)["cache_misses"]) / samples,
    )


def thread_seconds():
    """Return the CPU time of each of Python's threads, by its name, less its number in a pool, and its id."""
    seconds = {}
    for thread in threading.enumerate():
        with suppress(OSError):  # It has just ended.
            fields = Path(f"/proc/self/task/{thread.native_id}/stat").read_text().rpartition(")")[2].split()
            name = "training" if thread is threading.main_thread() else thread.name.partition("_")[0]
            seconds[name, thread.native_id] = (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")
    return seconds


def busy_seconds(events):
    """Return how long at least one of the device's streams was at work, in the events of a Chrome trace."""
    busy = end = 0
    for start, stop in sorted((x["ts"], x["ts"] + x["dur"]) for x in events if x.get("cat") in _DEVICE_WORK):
        busy, end = busy + max(stop - max(start, end), 0), max(end, stop)
    return busy / 1e6


def print_table(headings, rows):
    for cells in (headings, ["---"] * len(headings), *rows):
        print(f"| {' | '.join(cells)} |")
    print(flush=True)


def print_results(peers, runs):
    plain = peers["plain PyTorch"]
    rows = [[name, f"{rate:,.0f}", f"{rate / plain:.2f}", "-", "-"] for name, rate in peers.items()]
    for name, run in runs.items():
        busy = f"{run.device / run.step:.0%}" if run.device else "-"
        rows.append([f"Embank, {name}", f"{run.rate:,.0f}", f"{run.rate / plain:.2f}", busy, f"{run.misses:.2f}"])
    print_table(["set-up", "samples/s", "to plain PyTorch", "device busy", "misses a sample"], rows)
    for heading, columns in (
        ("the training thread's ms a step", [run.stages | {"whole step": run.step} for run in runs.values()]),
        ("each thread's CPU ms a step", [run.threads for run in runs.values()]),
    ):
        names = dict.fromkeys(name for column in columns for name, seconds in column.items() if seconds)
        print_table([heading, *runs], [[name, *(f"{1000 * x.get(name, 0):.2f}" for x in columns)] for name in names])


def main(options, folder):
    device, on_gpu, began = options.device, options.device.type == "cuda", time.monotonic()
    workload, steps = (FULL, 48) if on_gpu else (TINY, 10)
    workload = dataclasses.replace(workload, batch_size=options.batch_size or workload.batch_size)
    steps = max(options.steps or steps, TRACED_STEPS)
    writing = in_background(lambda: workload.write(folder / "clicks.parquet", steps), "data")
    processes = min(max(len(os.sched_getaffinity(0)) - 2, 1), 8) if on_gpu else 1
    passed = options.no_tests or run_gpu_tests(folder, processes, _TEST_SECONDS)

    if on_gpu:
        torch.cuda.set_device(device := torch.device("cuda", device.index or 0))
    data, name = writing.result(), torch.cuda.get_device_name(device) if on_gpu else "CPU, at a tiny size"
    print(f"{name}, torch {torch.__version__}, {workload.batch_size:,} samples a step\n", flush=True)
    keep_freed_memory()  # As in a worker.
    options.out.mkdir(parents=True, exist_ok=True)
    traces = {case: options.out / f"{case.replace(' ', '-')}.json" for case in CASES}
    runs = {case: embank(workload, data, steps, cached, device, traces[case]) for case, cached in CASES.items()}
    peers = {"plain PyTorch": plain_pytorch(workload, data, device)}
    try:
        if importlib.util.find_spec("torchrec"):
            peers["TorchRec"] = torchrec(workload, data, device)
    finally:
        print_results(peers, runs)
    print(f"Traces: {', '.join(map(str, traces.values()))}. All of it took {time.monotonic() - began:.0f} s.")
    if not passed:
        sys.exit("Some GPU tests failed. Their output is above the tables.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", type=torch.device, default="cuda", help="cpu tries the command at a tiny size")
    parser.add_argument("--steps", type=int, help="of one epoch")
    parser.add_argument("--batch-size", type=int)
    parser.add_argument("--no-tests", action="store_true", help="only measure")
    parser.add_argument("--out", type=Path, default="benchmark-traces", help="the folder for the traces")
    parser.add_argument("--scratch", default=".", help="a folder for the data and the runs")
    options = parser.parse_args()
    if options.device.type == "cuda" and not torch.cuda.is_available():
        parser.error("torch finds no GPU. To try the command without one, pass --device cpu.")
    with tempfile.TemporaryDirectory(prefix="benchmark-", dir=Path(options.scratch).resolve()) as scratch:
        main(options, Path(scratch))
