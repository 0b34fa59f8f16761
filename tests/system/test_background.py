import sys

from tests.support.servers import ROOT, run_to_success

PROGRAM = """
import time
from embank.system.background import Background

class SlowToClose:
    def __iter__(self):
        return self
    def __next__(self):
        return 1
    def __del__(self):
        time.sleep(0.3)
        print("closed")

background = Background(SlowToClose(), 1, "test")
next(background)
"""


def test_a_process_ends_only_once_its_threads_have_let_go_of_what_they_were_reading():
    for ending in ("", "background.close(); del background; time.sleep(0.1)"):
        assert run_to_success([sys.executable, "-c", PROGRAM + ending], ROOT) == "closed\n"
