"""How many workers each attempt gets. Ray Train's controller runs this module, so it imports nothing heavy."""

import logging
import time
from typing import Any

import ray
from ray.train.v2._internal.execution.scaling_policy import NoopDecision, ResizeDecision, ScalingDecision, ScalingPolicy
from ray.train.v2.api.config import ScalingConfig

from .backend import hide_from_console
from .nodes import usable_nodes

_LOOK_SECONDS, _MAILBOX_SECONDS = 5, 10


class UseFreeRoom(ScalingPolicy):
    """Starts as many workers as there is free room for, and has them save and restart when there is room for more.

    Ray Train's own policies count the CPUs that other jobs hold, and resize in the middle of a save.
    """

    def __init__(self, config: ScalingConfig, mailbox: Any) -> None:
        super().__init__(config)
        self._mailbox, self._each = mailbox, (config.resources_per_worker["CPU"], config.use_gpu)
        self._worker_nodes: list[str] = []
        self._has_rested = True
        self._look_seconds, self._looked, self._outgrown = _LOOK_SECONDS, 0.0, 0

    def after_controller_start(self, train_run_context: Any) -> None:
        hide_from_console(_is_left_to_the_failure_policy)
        super().after_controller_start(train_run_context)

    def make_decision_for_non_running_worker_group(self) -> ScalingDecision:
        self._maybe_send_resource_request()  # For an autoscaler.
        least, most, nodes = self.scaling_config.min_workers, self.scaling_config.max_workers, usable_nodes()
        # The controller takes calls, such as `abort`, only in the rest that follows a decision to do nothing.
        if not self._has_rested or sum(node.emptied().workers(*self._each) for node in nodes.values()) < least:
            self._has_rested = True
            return NoopDecision()
        # The last attempt's workers give their room back just before the new ones start.
        room = sum(node.workers(*self._each) + self._worker_nodes.count(name) for name, node in nodes.items())
        workers = min(max(room, least), most)
        if self._outgrown:  # Room that was gone by the restart, such as between another job's tasks, may be so again.
            self._look_seconds = _LOOK_SECONDS if workers > self._outgrown else 2 * self._look_seconds
        self._worker_nodes, self._has_rested, self._outgrown = [], False, 0
        return ResizeDecision(workers, self.scaling_config.resources_per_worker)

    def make_decision_for_running_worker_group(
        self, worker_group_state: Any, worker_group_status: Any
    ) -> ScalingDecision:
        self._maybe_send_resource_request()
        self._worker_nodes = [worker.metadata.node_id for worker in worker_group_state.workers]
        workers, most, now = len(self._worker_nodes), self.scaling_config.max_workers, time.monotonic()
        is_due = now - max(self._looked, worker_group_state.start_time) >= self._look_seconds
        if is_due and workers < most and not self._outgrown:
            self._looked = now
            if more := sum(node.workers(*self._each) for node in usable_nodes().values()):
                self._outgrown = workers
                self._mailbox.grow.remote(min(workers + more, most))
        return NoopDecision()

    def before_controller_execute_failure_decision(self, failure_decision: Any) -> None:
        ray.wait([self._mailbox.end_attempt.remote()], timeout=_MAILBOX_SECONDS)

    def _get_num_workers_for_resource_request(self) -> int:
        return self.scaling_config.max_workers


def _is_left_to_the_failure_policy(record: logging.LogRecord) -> bool:
    """The controller logs a traceback even for a wait for room that it is about to repeat."""
    return str(record.msg).startswith("Error in control loop iteration")
