"""The launcher that the command takes for one worker: a child process, which is restarted if it dies."""

import logging
import threading
from contextlib import closing

from ..errors import TransientError
from ..training.job import Job
from .child_process import ChildProcess
from .launcher import Driver
from .machine import check_local_job, local_device
from .mailbox import Mailbox, News
from .relay import Relay

log = logging.getLogger(__name__)


class SupervisedLauncher:
    """Making one starts the first worker, so that it gets ready while the driver checks the job.

    Args:
        may_fork: Whether this process has only imported torch, and never used it. A fork then saves importing it
            again. After a restart it has, so later workers are always new interpreters.
    """

    def __init__(self, may_fork: bool) -> None:
        self._worker = ChildProcess("fork" if may_fork else "spawn")

    def check(self, job: Job) -> None:
        check_local_job(job)

    def launch(self, job: Job, driver: Driver) -> None:
        cluster = job.config.cluster
        mailbox, lock = Mailbox(cluster.max_restarts), threading.Lock()

        def collect(stop: bool) -> News:
            with lock:
                return mailbox.collect(stop)

        log.info("Starting a worker on %s, without Ray.", local_device(cluster).type)
        relay = Relay(collect, driver.sinks.send, cluster)
        with closing(relay), driver.interrupts.calling(relay.interrupt):
            attempt = mailbox.begin_attempt()
            relay.start(self)
            while (cause := self._worker.run(job, mailbox, lock, attempt)) and not (relay.stopping or relay.aborting):
                with lock:
                    mailbox.post(attempt, 0, [], TransientError(cause))
                    mailbox.end_attempt()
                    attempt = mailbox.begin_attempt()
                    if mailbox.has_failed():
                        break
                    mailbox.say(logging.WARNING, f"Restarting from the last checkpoint. {cause}", once=False)
                self._worker = ChildProcess("spawn")
                if relay.aborting:  # That abort has met the last worker.
                    break
        self.close()
        if relay.failure:
            raise relay.failure

    def abort(self) -> None:
        """End the worker at once, as the relay asks."""
        self._worker.kill()

    kill = abort

    def close(self) -> None:
        self._worker.close()
