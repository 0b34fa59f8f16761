"""The bytes that a sample puts on the wire, as the shards grow. The ranks are threads, and the kernel counts."""

import tempfile
from concurrent.futures import ThreadPoolExecutor

import psutil
import torch
import torch.distributed as dist

from app.config import build_config
from app.distributed.process_group import World
from app.training.checkpointing import TrainerHooks
from app.training.job import prepare_job
from app.training.rank import run_job
from benchmarks.workload import Workload

MAIN, SAMPLES_A_RANK, STEPS = Workload(), 1024, (1, 4)


def loopback_bytes(data, shards, exchange, steps):
    """Everything counts: samples, ids, vectors or rows, gradients, the dense all-reduce and TCP's headers."""
    with tempfile.TemporaryDirectory(dir=data.parent) as folder:
        tree = MAIN.config(data, folder, shards)
        tree["train"] = {"batch_size": shards * SAMPLES_A_RANK, "max_steps": steps}
        for table in tree["tables"].values():
            table |= {"exchange": exchange, "sharding": "row_wise" if table["rows"] == max(MAIN.rows) else "auto"}
        job, store = prepare_job(build_config(tree, ["storage.cache_size=256MiB"])), dist.HashStore()

        def run(rank):
            run_job(job, World(rank, shards, store), torch.device("cpu"), TrainerHooks(lambda event: None))

        before = psutil.net_io_counters(pernic=True)["lo"].bytes_sent
        with ThreadPoolExecutor(shards) as ranks:
            list(ranks.map(run, range(shards)))
        return psutil.net_io_counters(pernic=True)["lo"].bytes_sent - before


def traffic(folder, steps, repeats):
    data = MAIN.write(folder / "clicks.parquet", 8 * SAMPLES_A_RANK * STEPS[1] // MAIN.batch_size)

    def per_sample(shards, exchange):
        short, long = (loopback_bytes(data, shards, exchange, steps) for steps in STEPS)  # Less the start and the end.
        return (long - short) / ((STEPS[1] - STEPS[0]) * shards * SAMPLES_A_RANK)

    for exchange, target in (("rows", "2 times at most"), ("auto", "2 times at most"), ("pooled", "")):
        two, eight = per_sample(2, exchange), per_sample(8, exchange)
        case = f"bytes a sample, large tables row-wise, 8 shards against 2, `exchange: {exchange}`"
        yield case, target, f"{eight / two:.2f} ({eight:,.0f} against {two:,.0f})"
