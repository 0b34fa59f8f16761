"""Spreads scoring over Ray actors, each with its own copy of the model."""

import itertools
import logging
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from typing import Any

import ray
import torch

from app.config.schema import ClusterConfig
from app.data.groups import RowGroup
from app.errors import EmbankError
from app.serving.scoring import Result, Task
from app.workers.cluster import alive_nodes, connect, place

_MOST_SHARE_ROWS, _RESTARTS, _CLOSE_SECONDS = 2**18, 3, 30
_SHARE_HOURS = 6  # The first share waits for a run to be exported.


class ScoringActor:
    def __init__(self, number: int, task: Task, cpus: float) -> None:
        torch.set_num_threads(max(1, int(cpus)))
        self._number, self._task, self._cleanup = number, task, ExitStack()
        self._score: Any = None

    def __repr__(self) -> str:
        return f"Scorer {self._number}"

    def score(self, groups: Sequence[RowGroup]) -> list[Result] | EmbankError:
        try:
            self._score = self._score or self._cleanup.enter_context(self._task.scorer())
            return list(self._score(groups))
        except EmbankError as error:
            return type(error)(str(error))

    def close(self) -> None:
        self._cleanup.close()


def score_on_ray(task: Task, groups: Sequence[RowGroup], workers: int | None) -> Iterator[Result]:
    """By default with one actor for each node."""
    with connect(ClusterConfig(device="cpu")):
        nodes = [node for node in alive_nodes() if node.cpus]
        count = min(workers or max(len(nodes), 1), len(groups))
        cluster = ClusterConfig(workers=[count], device="cpu")
        if not (placement := place(cluster, nodes)).fits:
            raise EmbankError(f"The cluster has no room for {count} scoring worker(s). Lower --workers.")
        options = {"num_cpus": placement.cpus, "max_restarts": _RESTARTS, "max_task_retries": _RESTARTS}
        kind = ray.remote(ScoringActor).options(scheduling_strategy="SPREAD", **options)
        actors = [kind.remote(number, task, placement.cpus) for number in range(count)]
        logging.getLogger(__name__).info("Scoring on %d worker(s).", count)
        calls = (actor.score.remote(share) for actor, share in zip(itertools.cycle(actors), _shares(groups, count)))
        pending = deque(itertools.islice(calls, 2 * count))
        try:
            while pending:
                if not ray.wait([pending[0]], timeout=3600 * _SHARE_HOURS)[0]:
                    raise EmbankError(f"No scores came for {_SHARE_HOURS} hours. Check that the cluster has room.")
                if isinstance(results := ray.get(pending.popleft()), EmbankError):
                    raise results
                pending.extend(itertools.islice(calls, 1))
                yield from results
        except ray.exceptions.RayActorError:
            raise EmbankError(
                f"A scoring worker died {_RESTARTS + 1} times. Look at the Ray dashboard's logs."
            ) from None
        finally:
            ray.wait([actor.close.remote() for actor in actors], num_returns=count, timeout=_CLOSE_SECONDS)


def _shares(groups: Sequence[RowGroup], workers: int) -> Iterator[list[RowGroup]]:
    size = min(_MOST_SHARE_ROWS, sum(group.rows for group in groups) // workers)
    starts = itertools.accumulate((group.rows for group in groups), initial=0)
    for _, share in itertools.groupby(zip(groups, starts, strict=False), lambda pair: pair[1] // size):
        yield [group for group, _ in share]
