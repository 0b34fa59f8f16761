"""Sets up one rank and runs a job on it, with or without Ray."""

import logging
import tempfile
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

import torch

from app.collectives import World
from app.config import Config
from app.embedding.shard import Shard
from app.memory import free_memory
from app.sharding.plan import make_plan
from app.sizes import format_size
from app.storage.scratch import scratch_folder
from app.tracking.events import Summary
from app.training.checkpointing import Host
from app.training.job import Job
from app.training.trainer import Trainer


@contextmanager
def open_trainer(job: Job, world: World, device: torch.device, host: Host) -> Iterator[Trainer]:
    plan = make_plan(job.config, range(world.first_shard, world.size), job.ids_per_sample)
    cache_size = _cache_size(job.config, world, device)
    with (
        closing(world),
        scratch_folder(Path(job.config.scratch_dir if world.rank in plan.shards else tempfile.gettempdir())) as folder,
        closing(Shard(job.config, plan.banks_on(world.rank), folder, cache_size, device)) as shard,
    ):
        yield Trainer(job, plan, shard, world, device, host)


def finish(trainer: Trainer, job: Job) -> Summary:
    """Evaluates. A collective, and the first rank's summary is the whole one."""
    metrics = trainer.evaluate() if job.eval else None
    history, sizes = trainer.meter.history(), trainer.checkpointer.world_sizes
    return Summary(
        steps=history.step,
        samples=history.samples,
        loss=history.losses[-1],
        samples_per_second=history.samples_per_second,
        eval=metrics,
        restarts=len(sizes) - 1,
        world_sizes=sizes,
        tables=history.tables,
    )


def run_job(job: Job, world: World, device: torch.device, host: Host) -> None:
    """Emits a summary, unless it is asked to stop."""
    with open_trainer(job, world, device, host) as trainer:
        if trainer.train():
            summary = finish(trainer, job)
            if world.rank == 0:
                host.emit(summary)


def _cache_size(config: Config, world: World, device: torch.device) -> int:
    on_gpu = device.type == "cuda"
    free = torch.cuda.mem_get_info(device)[0] if on_gpu else free_memory() // world.ranks_on_host
    size = config.storage.cache_size or free // 3
    if size > free and world.rank >= world.first_shard:
        logging.getLogger(__name__).warning(
            "storage.cache_size is %s, but this shard has %s free. It will run out of memory if the cache fills.",
            format_size(size),
            format_size(free),
        )
    return size
