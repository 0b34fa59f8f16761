"""What it costs to watch a run, and whether a starved run is told what it lacks."""

import json
import os
import socket
import subprocess
import sys
import time
from collections import Counter
from contextlib import suppress
from functools import partial
from statistics import median

import psutil

from benchmarks.runs import embank, watch
from benchmarks.workload import Workload

SUMMING = "model={name: 'benchmarks.scale:Summing'}"
_SETTLE_SECONDS, _WINDOW_SECONDS = 15, 120  # Tables are logged every 40 s, and the report every minute.
_CARRIERS = {"ray::Mailbox": "mailbox", "ray::DashboardAgent": "metrics agent"}


def _cpu_seconds(driver, worker):
    seconds = Counter()
    for process in (driver, *driver.children(recursive=True)):
        with suppress(psutil.NoSuchProcess):
            name = " ".join(process.cmdline()[:1])
            role = {driver.pid: "driver", worker: "worker"}.get(process.pid) or _CARRIERS.get(name.strip(), "other Ray")
            seconds[role] += sum(process.cpu_times()[:2])
    return seconds


def _shares_of_machine(tree, folder):
    """Each role's share of all cores' time, during two minutes of training."""
    folder.mkdir()
    (folder / "run.yaml").write_text(json.dumps(tree))
    command = [sys.executable, "-m", "app", "train", folder / "run.yaml", SUMMING, "train.epochs=10000"]
    with open(folder / "log", "w") as log:
        driver, status = psutil.Popen(command, stderr=log, stdout=subprocess.DEVNULL), folder / "status.json"
    try:
        while not (status.exists() and json.loads(status.read_text())["step"]):
            if driver.poll() is not None:
                sys.exit(f"embank train failed:\n{(folder / 'log').read_text()[-3000:]}")
            time.sleep(1)
        time.sleep(_SETTLE_SECONDS)
        worker = json.loads(status.read_text())["workers"][0]["pid"]
        before = _cpu_seconds(driver, worker)
        time.sleep(_WINDOW_SECONDS)
        used = _cpu_seconds(driver, worker) - before
    finally:
        with suppress(psutil.NoSuchProcess):
            driver.terminate()
        driver.wait()
    return {role: seconds / (_WINDOW_SECONDS * len(os.sched_getaffinity(0))) for role, seconds in used.items()}


def logging(folder, steps, repeats):
    """Rates vary by far more than 2%, so this counts CPU time. The peer has the same 200 id columns in one table."""
    workload = Workload(rows=(35_000,) * 200, hot=(1,) * 200, dim=16)
    data = workload.write(folder / "clicks.parquet", steps // 2)
    one = {"tables": {"all": {"dim": 16, "features": list(workload.tables)}}}
    many, few = (
        _shares_of_machine(workload.config(data, folder / name) | tables, folder / name)
        for name, tables in (("many", {}), ("one", one))
    )
    parts = ", ".join(f"{role} {many[role]:.1%} against {few[role]:.1%}" for role in sorted(many))
    # All of the driver's time counts. The processes that carry the metrics are there whether or not anything is logged.
    cost = many["driver"] + sum(max(many[role] - few[role], 0) for role in _CARRIERS.values())
    yield "Logging 200 tables", "under 2% of the machine", f"{cost:.1%} (beside one table: {parts})"


def outage(folder, steps, repeats):
    """The rate beside a tracking server that takes connections and never answers, over that with a SQLite file."""
    workload = Workload(rows=(40_000,) * 8, hot=(4,) * 8)
    data = workload.write(folder / "clicks.parquet", steps)

    def rate(name, *overrides):
        (run := folder / name).mkdir()
        (run / "run.yaml").write_text(json.dumps(workload.config(data, run)))
        watch(["train", run / "run.yaml", "cluster.device=cpu", *overrides], run)
        return json.loads((run / "summary.json").read_text())["samples_per_second"]

    with socket.create_server(("127.0.0.1", 0)) as silent:
        hanging = f"mlflow.tracking_uri=http://127.0.0.1:{silent.getsockname()[1]}"
        ratios = [rate(f"hanging-{n}", hanging) / rate(f"working-{n}") for n in range(repeats)]
    spread = f"from {min(ratios):.2f} to {max(ratios):.2f}"
    yield "A tracking server that hangs", "no slower", f"{median(ratios):.2f} times the rate ({spread})"


def starved(folder, steps, repeats):
    """Where the diagnosis gives a setting, the run is repeated with it."""
    flat = Workload(rows=(40_000,) * 8, hot=(4,) * 8, skew=0.5)
    long = Workload(rows=(1_000_000,) * 4, hot=(250,) * 4, dim=16)
    cut = {name: {"dim": 16, "features": [name], "last": 1} for name in long.tables}
    clicks, lists = flat.write(folder / "flat.parquet", steps), long.write(folder / "long.parquet", steps // 4)
    cases = {
        "cache": partial(embank, flat, clicks, SUMMING, "storage.cache_size=32MiB"),
        "reading": partial(embank, long, lists, SUMMING, f"tables={json.dumps(cut)}", "train.epochs=6"),
        "compute": partial(embank, flat, clicks, "model.options.top=[1024, 1024]", "train.accumulation_steps=16"),
    }
    for lack, train in cases.items():
        summary = train().summary
        found, rate = summary["diagnosis"], summary["samples_per_second"]
        result = f"{found['bottleneck']}: {found['finding']} {found['advice']}"
        if found["settings"]:
            after = train(*found["settings"]).summary
            result += f" With that: {after['samples_per_second'] / rate:.2f} times as fast"
            result += f", and {after['diagnosis']['bottleneck']}."
        yield f"Starved of {lack}", lack, result
