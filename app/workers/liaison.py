"""A worker's calls to Ray Train. Each is a barrier, so one thread on every worker makes them, in one order."""

import json
import queue
import tempfile
import threading
from collections.abc import Callable
from concurrent.futures import wait
from pathlib import Path

import ray.train
from ray.train.collective import broadcast_from_rank_zero

from app.background import in_background
from app.tracking.events import Saved

_ROUND_SECONDS, _CLOSE_SECONDS = 2, 30


class Liaison:
    """Reports checkpoints to Ray Train, and asks for one when a node gets notice of preemption."""

    def __init__(self, rank: int, request_save: Callable[[], None]) -> None:
        self._first, self._request_save = rank == 0, request_save
        self.saved: queue.SimpleQueue[Saved] = queue.SimpleQueue()
        self._closing = threading.Event()
        self._outcome = in_background(self._run, "liaison")

    def close(self) -> None:
        self._closing.set()
        wait([self._outcome], _CLOSE_SECONDS)

    def _run(self) -> None:
        notice, closing = None, False
        while not closing:
            news = None
            if self._first:
                news = self._closing.wait(_ROUND_SECONDS), [self.saved.get() for _ in range(self.saved.qsize())][-1:]
            closing, checkpoints = broadcast_from_rank_zero(news)
            for saved in checkpoints:
                self._report(saved)
            if not closing and (latest := ray.train.get_preemption_info()) not in (None, notice):
                notice = latest
                self._request_save()

    def _report(self, saved: Saved) -> None:
        """Only a pointer: Ray Train refuses to restart once a checkpoint that it was given has been retired."""
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "pointer.json").write_text(json.dumps({"version": 1, "manifest": saved.manifest}))
            checkpoint = ray.train.Checkpoint.from_directory(folder) if self._first else None
            metrics = {"step": saved.step, "manifest": saved.manifest, "new_bytes": saved.new_bytes}
            ray.train.report(metrics, checkpoint, checkpoint_dir_name=f"step-{saved.step:010d}")
