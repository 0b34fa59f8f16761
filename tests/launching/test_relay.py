"""The driver's relay, on a real mailbox that is called in this process and not through Ray."""

import logging
import threading
from types import SimpleNamespace

import pytest

from app.config.schema import ClusterConfig
from app.errors import StorageError
from app.launching.mailbox import Mailbox
from app.launching.relay import Relay
from app.launching.worker_log import forward_log
from app.tracking.events import Preloading, Saved
from tests.support.servers import wait_until

SAVED = Saved(5, "manifest", 1, 1)


@pytest.fixture
def watch(monkeypatch, caplog):
    """Starts a relay. Returns it, its mailbox, and an event that is set when the controller is told to abort."""
    for name in ("embank.launching.relay", "embank.tracking.failures"):
        monkeypatch.setattr(logging.getLogger(name), "handlers", [caplog.handler])
        monkeypatch.setattr(logging.getLogger(name), "propagate", False)

    def start(send):
        mailbox, aborted = Mailbox(max_restarts=2), threading.Event()
        relay = Relay(mailbox.collect, send, ClusterConfig())
        relay.start(SimpleNamespace(abort=aborted.set))
        return relay, mailbox, aborted

    return start


def test_events_that_cannot_be_recorded_bring_one_warning_and_later_ones_arrive(watch, caplog):
    arrived = []

    def send(event):
        arrived.append(event if isinstance(event, Saved) else {}["ssd_read_bytes"])

    relay, mailbox, aborted = watch(send)
    mailbox.post(mailbox.begin_attempt(), 0, [Preloading(1, 2), Preloading(2, 2), SAVED], None)
    wait_until(lambda: arrived, 20)
    relay.close()
    assert (arrived, relay.failure, aborted.is_set()) == ([SAVED], None, False)
    (warning,) = caplog.messages
    assert "lack Preloading events" in warning
    assert "KeyError: 'ssd_read_bytes'" in warning


def test_an_explained_failure_to_record_ends_the_run(watch):
    def send(event):
        raise StorageError("run.dir is gone")

    relay, mailbox, aborted = watch(send)
    mailbox.post(mailbox.begin_attempt(), 0, [SAVED], None)
    assert aborted.wait(20)
    relay.close()
    assert str(relay.failure) == "run.dir is gone"


def test_a_bug_on_the_relay_s_thread_ends_the_run(watch):
    relay, mailbox, aborted = watch(print)
    mailbox.say("no level", "a line")
    assert aborted.wait(20)
    relay.close()
    assert "TypeError: level must be an integer" in str(relay.failure)


def test_a_warning_on_the_workers_reaches_the_driver_s_log_once(watch, caplog, monkeypatch):
    relay, mailbox, _ = watch(print)
    for name in ("handlers", "propagate", "level"):
        monkeypatch.setattr(logging.getLogger("embank"), name, getattr(logging.getLogger("embank"), name))
    monkeypatch.setattr(threading, "excepthook", threading.excepthook)
    forward_log(mailbox.say)
    for _rank in range(2):
        logging.getLogger("embank.training.rank").warning("This run may not fit. %s", "100% of the disk.")
    relay.close()
    assert caplog.record_tuples == [
        ("embank.launching.relay", logging.WARNING, "This run may not fit. 100% of the disk.")
    ]
