"""Sets up one rank and runs a job on it, with or without Ray."""

import logging
from collections.abc import Callable, Iterator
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
from app.tracking.events import Event, Summary
from app.training.job import Job
from app.training.trainer import Trainer


@contextmanager
def open_trainer(job: Job, world: World, device: torch.device, emit: Callable[[Event], None]) -> Iterator[Trainer]:
    plan = make_plan(job.config, world.size, job.ids_per_sample)
    cache_size = _cache_size(job.config, world, device)
    with (
        scratch_folder(Path(job.config.scratch_dir)) as folder,
        closing(Shard(job.config, plan.banks_on(world.rank), folder, cache_size, device)) as shard,
    ):
        yield Trainer(job, plan, shard, world, device, emit)


def run_job(job: Job, world: World, device: torch.device, emit: Callable[[Event], None]) -> Summary:
    """The first rank's summary is the whole one."""
    with open_trainer(job, world, device, emit) as trainer:
        trainer.train()
        return trainer.meter.summarise(trainer.evaluate() if job.eval else None)


def _cache_size(config: Config, world: World, device: torch.device) -> int:
    on_gpu = device.type == "cuda"
    free = torch.cuda.mem_get_info(device)[0] if on_gpu else free_memory() // world.ranks_on_host
    size = config.storage.cache_size or free // 3
    if size > free:
        logging.getLogger(__name__).warning(
            "storage.cache_size is %s, but this shard has %s free. It will run out of memory if the cache fills.",
            format_size(size),
            format_size(free),
        )
    return size
