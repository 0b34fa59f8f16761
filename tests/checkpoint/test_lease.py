import json
import subprocess
import sys

import pytest

from app.checkpoint.folder import Folder
from app.checkpoint.lease import lease
from app.errors import InputError


def test_a_live_run_keeps_others_out_and_a_killed_one_does_not(tmp_path):
    program = (
        "import sys; from app.checkpoint.folder import Folder; from app.checkpoint.lease import lease\n"
        "with lease(Folder(sys.argv[1]), 1): print(flush=True); input()"
    )
    folder = Folder(str(tmp_path))
    with subprocess.Popen(
        [sys.executable, "-c", program, tmp_path], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as other:
        other.stdout.readline()
        with pytest.raises(InputError, match=f"in use by a live run: process {other.pid} "), lease(folder):
            pass
        other.kill()
    with lease(folder, expiry_seconds=10**6):  # On the same machine, there is no waiting for it to expire.
        assert len(list(tmp_path.glob("lease/*.json"))) == 1
    assert not list(tmp_path.glob("lease/*.json"))


def test_the_lease_of_another_machine_expires_when_it_stops_changing(tmp_path):
    folder = Folder(str(tmp_path))
    folder.write("lease/other.json", json.dumps({"host": "gone", "pid": 1, "space": "other"}).encode())
    with lease(folder, expiry_seconds=0.3):
        assert "lease/other.json" not in folder.names("lease")


def test_an_unreadable_lease_that_keeps_changing_is_still_live(tmp_path, monkeypatch):
    folder, contents = Folder(str(tmp_path)), iter([b"{torn", b"{torn again"])
    folder.write("lease/other.json")
    monkeypatch.setattr(folder, "read", lambda name: next(contents))
    with pytest.raises(InputError, match="in use by a live run"), lease(folder, expiry_seconds=3):
        pass
