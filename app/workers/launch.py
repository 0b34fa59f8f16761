"""Runs a job's workers under Ray Train's `TorchTrainer`, and relays what they report."""

import functools
import os
import re
import threading
import uuid
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ray
from ray.train import LoggingConfig, RunConfig, ScalingConfig
from ray.train.backend import Backend
from ray.train.torch import TorchConfig, TorchTrainer
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from app.errors import EmbankError
from app.tracking.events import Event
from app.training.job import Job
from app.workers.cluster import Placement
from app.workers.mailbox import Mailbox
from app.workers.worker import Assignment, run_worker

_COLLECT_SECONDS = 0.5


@dataclass
class _OwnProcessGroups(TorchConfig):
    """Ranks make their own process groups, one for each thread, so Ray Train's default one is left out."""

    @property
    def backend_cls(self) -> type[Backend]:
        return Backend


def launch(job: Job, placement: Placement, ray_folder: str, send: Callable[[Event], None]) -> None:
    here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
    mailbox: Any = ray.remote(Mailbox).options(num_cpus=0, scheduling_strategy=here).remote()
    name = re.sub(r"[^\w.-]", "_", Path(job.config.run_dir).name)[:100]
    trainer = TorchTrainer(
        functools.partial(run_worker, Assignment(job, placement.cpus, os.getcwd(), mailbox)),
        torch_config=_OwnProcessGroups(),
        scaling_config=ScalingConfig(
            num_workers=job.config.cluster.workers,
            use_gpu=placement.gpu,
            resources_per_worker={"CPU": placement.cpus, **({"GPU": 1} if placement.gpu else {})},
        ),
        run_config=RunConfig(
            name=f"{name}-{uuid.uuid4().hex[:6]}", storage_path=ray_folder, logging_config=LoggingConfig("WARNING")
        ),
    )

    def relay() -> EmbankError | None:
        events, failure = ray.get(mailbox.collect.remote())
        for event in events:
            send(event)
        return failure

    def keep_relaying() -> None:
        with suppress(ray.exceptions.RayError):
            while not ended.wait(_COLLECT_SECONDS):
                relay()

    ended = threading.Event()
    thread = threading.Thread(target=keep_relaying, name="relay", daemon=True)
    thread.start()
    try:
        trainer.fit()
    finally:
        ended.set()
        thread.join()
    if failure := relay():
        raise failure
