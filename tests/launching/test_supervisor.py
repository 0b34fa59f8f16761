"""What the driver hears of errors beside a rank, through a real mailbox that is called in this process."""

import threading

import pytest
import torch

from app.config import build_config
from app.distributed.process_group import World
from app.launching.mailbox import Mailbox
from app.launching.supervisor import Supervisor
from app.training.job import prepare_job
from app.workers.shard_actor import supervise
from tests.support.clicks import click_config, write_clicks


@pytest.fixture
def start(tmp_path):
    """Starts a rank. Returns its supervisor and its mailbox."""
    tree = click_config(write_clicks(tmp_path / "train.parquet"))
    tree["model"] = {"name": "tests.support.models:Gated", "options": {"gate": str(tmp_path / "gate")}}
    job = prepare_job(build_config(tree, [f"run.dir={tmp_path}/run", "storage.cache_size=1MiB"]))

    def start_rank(meet):
        mailbox = Mailbox(max_restarts=2)
        return Supervisor(job, mailbox.post, mailbox.begin_attempt(), 0, meet, torch.device("cpu")), mailbox

    return start_rank


def test_an_error_in_the_user_s_model_is_given_with_the_model_s_own_lines_alone(start, tmp_path):
    (tmp_path / "gate.bug").touch()
    supervisor, _ = start(World)
    first, *lines = supervisor.watch(lambda events: None).failure.splitlines()
    assert first == "The model tests.support.models:Gated failed on rank 0. ZeroDivisionError: a bug in the model"
    (place,) = [line for line in lines if "File" in line]
    assert "support/models.py" in place


def test_a_failure_of_a_shard_actor_s_supervisor_ends_the_run(start, monkeypatch):
    over = threading.Event()
    supervisor, mailbox = start(lambda: over.wait() and 1 / 0)
    monkeypatch.setattr(supervisor, "watch", lambda on_events: {}["a bug"])
    supervise(supervisor, rank=0)
    over.set()
    assert "KeyError: 'a bug'" in str(mailbox.collect(stop=False).failure)
