"""A shard in a named actor of its own, which outlives the trainers."""

from concurrent.futures import wait
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import ray
import torch

from app.background import in_background
from app.checkpoint.mirror import Mirror
from app.config.schema import ClusterConfig
from app.errors import EmbankError
from app.storage.scratch import scratch_folder
from app.workers.rendezvous import Meeting
from app.workers.supervisor import Assignment, Supervisor, prepare_process

_UNWIND_SECONDS = 20


class ShardActor:
    def __init__(self, number: int) -> None:
        self._number, self._attempt = number, 0
        self._cleanup = ExitStack()
        self._mirror: Mirror | None = None
        self._supervisor: Supervisor | None = None

    def __repr__(self) -> str:
        return f"Shard {self._number}"

    def attempt(self) -> int:
        """The attempt that it serves. An actor that Ray has rebuilt serves none."""
        return self._attempt

    def serve(self, assignment: Assignment, meeting: Meeting) -> None:
        """Joins a new set of trainers, from the last checkpoint."""
        self._unwind()
        config, rank = assignment.job.config, meeting.trainers + self._number
        resources = config.cluster.shard_resources
        prepare_process(assignment.working_directory, resources.get("CPU", 1))
        try:
            self._mirror = self._mirror or Mirror(self._cleanup.enter_context(scratch_folder(Path(config.scratch_dir))))
        except EmbankError as error:
            ray.get(assignment.mailbox.post.remote(meeting.attempt, rank, [], error))
            return
        device = torch.device("cuda:0" if "GPU" in resources else "cpu")
        self._attempt = meeting.attempt
        self._supervisor = supervisor = Supervisor(
            assignment, meeting.attempt, rank, lambda: meeting.join(rank), device, self._mirror
        )
        in_background(lambda: supervisor.watch(lambda events: None), "supervisor")

    def close(self) -> None:
        self._unwind()
        self._cleanup.close()

    def _unwind(self) -> None:
        """The last attempt ends by itself once its trainers are gone, and frees its cache."""
        if self._supervisor is not None:
            wait([self._supervisor.outcome], _UNWIND_SECONDS)


def start_shard_actors(config: ClusterConfig, run_name: str) -> list[Any]:
    """The driver owns them, so they end with the job. They reserve only what the config names."""
    resources = dict(config.shard_resources)
    options = {
        "num_cpus": resources.pop("CPU", 0),
        "num_gpus": resources.pop("GPU", 0),
        "memory": resources.pop("memory", None),
        "resources": resources,
        "label_selector": config.shard_labels or None,
        "scheduling_strategy": "SPREAD",
        "max_restarts": -1,
        "max_task_retries": -1,
    }
    return [
        ray.remote(ShardActor).options(name=f"{run_name}-shard-{number}", **options).remote(number)
        for number in range(config.shard_actors)
    ]
