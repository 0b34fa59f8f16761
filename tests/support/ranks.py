"""Runs the engine without Ray, on ranks that talk over real gloo connections."""

import queue
import tempfile
import threading
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from multiprocessing import get_context

import numpy as np
import torch
import torch.distributed as dist

from app.collectives import World
from app.config import build_config
from app.storage.layout import UNTRAINED
from app.training.job import prepare_job
from app.training.rank import open_trainer

CPU = torch.device("cpu")


def on_threads(size, work):
    """Each rank's result. The first failure is raised at once, since the other ranks may be waiting for it."""
    store, results = dist.HashStore(), queue.SimpleQueue()

    def run(rank):
        try:
            results.put((rank, work(World(rank, size, store, timeout_seconds=120))))
        except BaseException as error:
            results.put(error)

    for rank in range(size):
        threading.Thread(target=run, args=(rank,), daemon=True).start()
    by_rank = {}
    while len(by_rank) < size:
        if isinstance(result := results.get(), BaseException):
            raise result
        by_rank[result[0]] = result[1]
    return [by_rank[rank] for rank in range(size)]


@dataclass
class Trained:
    rows: dict
    """(table, id) to weights."""
    state: dict
    dense: dict
    summary: object
    events: list
    models: list


def rows_of(trainer, keys):
    """The weights and state of those (table, id) keys that count as rows on this shard."""
    numbers = {name: number for number, name in enumerate(trainer.plan.config.tables)}
    for cache in trainer.shard.caches:
        wanted = [key for key in keys if numbers[key[0]] in cache.bank.tables]
        tables = np.array([numbers[name] for name, _ in wanted], np.int32)
        found = cache.peek(tables, np.array([row_id for _, row_id in wanted], np.int64))
        for key, step, values in zip(wanted, found.steps, found.values, strict=True):
            if step != UNTRAINED:
                yield key, np.split(values, [cache.bank.layout.dim])


def _train_rank(job, world, keys, device):
    events = []
    with open_trainer(job, world, device, events.append) as trainer:
        trainer.train()
        summary = trainer.meter.summarise(trainer.evaluate() if job.eval else None)
        return list(rows_of(trainer, keys)), trainer.dense.model.cpu(), summary, events


def _train_process(job, rank, size, path, keys, device):
    torch.set_num_threads(1)
    return _train_rank(job, World(rank, size, dist.FileStore(path, size), timeout_seconds=120), keys, device)


def train(tree, *overrides, keys=(), device=CPU, processes=False):
    """Threads share torch's random generator, so a model that draws from it on several ranks needs processes."""
    with tempfile.TemporaryDirectory() as folder:
        job = prepare_job(build_config(tree, [f"run.dir={folder}", "storage.cache_size=64MiB", *overrides]))
        size, keys = job.config.cluster.workers, list(keys)
        if processes:
            with ProcessPoolExecutor(size, get_context("spawn")) as pool:
                arguments = size, f"{folder}/store", keys, device
                futures = [pool.submit(_train_process, job, rank, *arguments) for rank in range(size)]
                results = [future.result() for future in futures]
        else:
            results = on_threads(size, lambda world: _train_rank(job, world, keys, device))
    rows = [row for result in results for row in result[0]]
    assert len(dict(rows)) == len(rows), "a row is on two shards"
    models = [result[1] for result in results]
    dense = models[0].state_dict()
    for model in models[1:]:
        torch.testing.assert_close(model.state_dict(), dense, rtol=0, atol=0)
    weights, state = ({key: parts[i] for key, parts in rows} for i in (0, 1))
    return Trained(weights, state, dense, *results[0][2:], models)


def total(trained, counter):
    return sum(counts[counter] for counts in trained.summary.tables.values())
