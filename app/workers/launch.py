"""Runs a job's workers under Ray Train's `TorchTrainer`."""

import functools
import os
from collections.abc import Callable
from typing import Any

import ray
from ray.train.v2._internal.callbacks.placement_group_callback import PlacementGroupCleanerCallback
from ray.train.v2.api.config import CheckpointConfig, FailureConfig, LoggingConfig, RunConfig, ScalingConfig
from ray.train.v2.api.exceptions import TrainingFailedError
from ray.train.v2.torch.torch_trainer import TorchTrainer
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from ..config import Config
from ..errors import EmbankError
from ..filesystems import locate
from ..text.uris import join
from ..tracking.events import Event
from ..training.job import Job
from .backend import OwnProcessGroups, RetryUnlessFailed, last_line
from .cluster import Placement
from .environment import answer_seconds, interrupt_on_signals, worker_settings
from .mailbox import Mailbox
from .relay import Relay
from .scaling import UseFreeRoom
from .shard_actor import start_shard_actors
from .supervisor import Assignment
from .worker import run_worker

RAY_FOLDER = "ray"
_SHARD_CLOSE_SECONDS = 30


class _Trainer(TorchTrainer):
    mailbox: Any
    relay: Relay

    def _create_default_callbacks(self) -> list[Any]:
        """The cleaner fails without Ray's dashboard, and has nothing to do: Ray frees a job's room when it ends."""
        return [x for x in super()._create_default_callbacks() if not isinstance(x, PlacementGroupCleanerCallback)]

    def _initialize_and_run_controller(self, **arguments: Any) -> Any:
        arguments["failure_policy"] = RetryUnlessFailed(self.run_config.failure_config, self.mailbox)
        arguments["scaling_policy"] = UseFreeRoom(self.scaling_config, self.mailbox)
        return super()._initialize_and_run_controller(**arguments)

    def _register_sigint_handler(self, controller: Any) -> None:
        """Ray Train's own Ctrl-C handler aborts at once. The relay's saves first."""
        self.relay.start(controller)


def launch(job: Job, name: str, placement: Placement, send: Callable[[Event], None]) -> None:
    """Returns when training has ended, or been stopped."""
    config, cluster = job.config, job.config.cluster
    here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
    mailbox_name = f"{name}-mailbox"
    beside_driver = ray.remote(Mailbox).options(name=mailbox_name, num_cpus=0, scheduling_strategy=here)
    mailbox = beside_driver.remote(cluster.max_restarts, job if cluster.shard_actors else None)
    shards = start_shard_actors(cluster, name, mailbox_name)
    elastic = cluster.min_workers < cluster.max_workers
    trainer = _Trainer(
        functools.partial(run_worker, Assignment(job, placement.cpus, os.getcwd(), mailbox, shards, answer_seconds())),
        torch_config=OwnProcessGroups(),
        scaling_config=ScalingConfig(
            num_workers=(cluster.min_workers, cluster.max_workers) if elastic else cluster.max_workers,
            use_gpu=placement.gpu,
            resources_per_worker={"CPU": placement.cpus, **({"GPU": 1} if placement.gpu else {})},
        ),
        run_config=_run_config(config, name),
    )
    trainer.mailbox = mailbox
    trainer.relay = relay = Relay(mailbox, send, cluster)
    failure = None
    try:
        trainer.fit()
    except TrainingFailedError as error:
        failure = EmbankError(f"Ray Train gave up. {error}")
    except ray.exceptions.RayError as error:
        if not relay.aborting:  # An abort ends the controller under the call that waits for it.
            failure = EmbankError(f"Lost Ray Train's controller: {last_line(error)} Run again to resume.")
    finally:
        interrupt_on_signals()
        relay.close()
        if shards and relay.started:
            ray.wait([shard.close.remote() for shard in shards], num_returns=len(shards), timeout=_SHARD_CLOSE_SECONDS)
    if failure := relay.failure or failure:
        raise failure


def _run_config(config: Config, name: str) -> RunConfig:
    filesystem, path = locate(join(config.run_dir, RAY_FOLDER))
    return RunConfig(
        name=name,
        storage_path=path,
        storage_filesystem=filesystem,
        worker_runtime_env={"env_vars": worker_settings()},
        failure_config=FailureConfig(max_failures=-1),  # The mailbox counts restarts, since the last checkpoint.
        checkpoint_config=CheckpointConfig(num_to_keep=config.checkpoint.keep),
        logging_config=LoggingConfig("ERROR"),
    )
