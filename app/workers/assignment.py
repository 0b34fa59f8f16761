"""What the driver gives each Ray Train worker and shard actor."""

from dataclasses import dataclass
from typing import Any

import ray

from ..launching.mailbox import Orders
from ..launching.supervisor import prepare_process
from ..launching.worker_log import forward_log
from ..training.job import Job


@dataclass(frozen=True)
class Assignment:
    job: Job
    cpus: float
    working_directory: str
    mailbox: Any
    shards: list[Any]
    """The shard actors, if there are any."""
    answer_seconds: float
    """How long a shard actor may take to answer, before it counts as dead."""

    def prepare_process(self, cpus: float) -> None:
        forward_log(self.mailbox.say.remote)
        prepare_process(self.job, max(1, int(cpus)), self.working_directory)

    def post(self, *arguments: Any) -> Orders:
        """Call `Mailbox.post` in the mailbox's actor."""
        return ray.get(self.mailbox.post.remote(*arguments))
