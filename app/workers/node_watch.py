"""Follows an elastic run's nodes, so that Ray Train resizes soon after they change, and loses little work."""

from contextlib import suppress

import ray

_COORDINATOR = "AutoscalingCoordinator"


def _alive() -> set[str]:
    return {node["NodeID"] for node in ray.nodes() if node["Alive"]}


def _refresh_ray_train() -> None:
    """Ray Train sizes a run from this actor's view of the cluster, which is otherwise up to 20 s old."""
    with suppress(ValueError, AttributeError):  # It is internal to Ray. Without it, the run only waits longer.
        ray.get_actor(_COORDINATOR, namespace=_COORDINATOR)._tick.remote()


class NodeWatch:
    def __init__(self) -> None:
        self._nodes, self._awaiting_save = _alive(), False

    def wants_checkpoint(self, training: bool) -> bool:
        """Ray Train resizes without warning, so a node that has just joined calls for a checkpoint first."""
        before, self._nodes = self._nodes, _alive()
        if self._nodes == before:
            return False
        self._awaiting_save = training and self._nodes > before
        if not self._awaiting_save:
            _refresh_ray_train()
        return self._awaiting_save

    def saved(self) -> None:
        if self._awaiting_save:
            self._awaiting_save = False
            _refresh_ray_train()
