"""Spreads scoring over Ray actors, each with its own copy of the model."""

import itertools
import logging
from collections import deque
from collections.abc import Generator, Iterator, Sequence
from contextlib import ExitStack
from typing import Any

import ray
import torch

from ..config.schema import ClusterConfig
from ..data.reading.groups import RowGroup
from ..errors import EmbankError
from ..launching.worker_log import forward_log
from ..serving.batch.tasks import Result, Task
from .cluster import on_ray, place, place_on_cluster
from .installation import check_installation
from .nodes import usable_nodes

_MOST_SHARE_ROWS, _RESTARTS, _CLOSE_SECONDS = 2**18, 3, 30
_SHARE_HOURS = 6  # The first share waits for a run to be exported.

log = logging.getLogger(__name__)


class ScoringActor:
    def __init__(self, number: int, task: Task, cpus: float) -> None:
        torch.set_num_threads(max(1, int(cpus)))
        self._number, self._task, self._cleanup = number, task, ExitStack()
        self._score: Any = None
        self._lines: list[tuple[int, str]] = []
        forward_log(lambda level, line: self._lines.append((level, line)))

    def __repr__(self) -> str:
        return f"Scorer {self._number}"

    def score(self, groups: Sequence[RowGroup]) -> tuple[list[Result] | EmbankError, list[tuple[int, str]]]:
        """Returns the results, and the lines that have been logged since the last call."""
        results = self._results(groups)
        lines, self._lines = self._lines, []
        return results, lines

    def _results(self, groups: Sequence[RowGroup]) -> list[Result] | EmbankError:
        try:
            self._score = self._score or self._cleanup.enter_context(self._task.scorer())
            return list(self._score(groups))
        except EmbankError as error:
            return type(error)(str(error))

    def close(self) -> None:
        self._cleanup.close()


def _start_actors(task: Task, most: int, workers: int | None) -> list[Any]:
    """Returns once they run, on CPUs that other jobs have left free or have given up since."""
    nodes = list(usable_nodes().values())
    count = min(workers or max(sum(node.cpus >= 1 for node in nodes), 1), most)
    cluster = ClusterConfig(workers=[count], device="cpu")
    if not place(cluster, [node.emptied() for node in nodes]).fits:
        raise EmbankError(f"The cluster has no room for {count} scoring worker(s). Lower --workers.")
    cpus = place_on_cluster(cluster).cpus
    options = {"num_cpus": cpus, "max_restarts": _RESTARTS, "max_task_retries": _RESTARTS}
    kind = ray.remote(ScoringActor).options(scheduling_strategy="SPREAD", **options)
    actors = [kind.remote(number, task, cpus) for number in range(count)]
    log.info("Scoring on %d worker(s).", count)
    starts = [actor.__ray_ready__.remote() for actor in actors]
    if waiting := ray.wait(starts, num_returns=count, timeout=cluster.timeout_seconds)[1]:
        raise EmbankError(
            f"{len(waiting)} scoring worker(s) found no room in {cluster.timeout_seconds:g} s. Lower --workers, or "
            "run again once other jobs have ended."
        )
    return actors


def score_on_ray(task: Task, groups: Sequence[RowGroup], workers: int | None) -> Generator[Result, None, None]:
    """By default with one actor for each node that has a free CPU."""
    check_installation()
    with on_ray():
        actors, said = _start_actors(task, len(groups), workers), set[str]()
        count = len(actors)
        calls = (actor.score.remote(share) for actor, share in zip(itertools.cycle(actors), _shares(groups, count)))
        pending = deque(itertools.islice(calls, 2 * count))
        try:
            while pending:
                if not ray.wait([pending[0]], timeout=3600 * _SHARE_HOURS)[0]:
                    raise EmbankError(f"No scores came for {_SHARE_HOURS} hours. Check that the cluster has room.")
                results, lines = ray.get(pending.popleft())
                for level, line in lines:
                    if line not in said:
                        said.add(line)
                        log.log(level, "%s", line)
                if isinstance(results, EmbankError):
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
