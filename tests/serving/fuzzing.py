"""Damages an export's files in seeded ways, in a process of its own with a cap on memory and on each case's time.

`python -m tests.serving.fuzzing EXPORT DATA CASES` prints each case's file, place and outcome, as JSON Lines.
"""

import faulthandler
import json
import random
import resource
import sys
from pathlib import Path

import psutil
import pyarrow.parquet as pq

from app.errors import EmbankError
from app.serving.runtime.scorer import Scorer

MORE_BYTES, CASE_SECONDS = 2**30, 60


def damage(content, rng):
    """Mostly one flipped bit, since that is the hardest to notice."""
    content, at = bytearray(content), rng.randrange(len(content))
    kind = rng.choice(["bit"] * 6 + ["ones", "noise", "cut", "gap"])
    if kind == "bit":
        content[at] ^= 1 << rng.randrange(8)
    elif kind in ("ones", "noise"):
        size = len(content[at : at + rng.randint(1, 8)])
        content[at : at + size] = b"\xff" * size if kind == "ones" else rng.randbytes(size)
    else:
        del content[at : None if kind == "cut" else at + rng.randint(1, 40)]
    return f"{kind} at {at}", bytes(content)


def main(export, data, cases):
    rows = pq.read_table(data)
    expected = Scorer(export).predict(rows)
    cap = psutil.Process().memory_info().data + MORE_BYTES
    resource.setrlimit(resource.RLIMIT_DATA, (cap, cap))
    files = [*sorted(export.glob("tables/*/*")), export / "export.json", export / "model.safetensors"]
    for seed in range(cases):
        path, rng = files[seed % len(files)], random.Random(seed)
        place, damaged = damage(whole := path.read_bytes(), rng)
        path.write_bytes(damaged)
        faulthandler.dump_traceback_later(CASE_SECONDS, exit=True)
        try:
            outcome = "same" if Scorer(export).predict(rows) == expected else "other scores"
        except EmbankError as error:
            outcome = "named" if str(path) in str(error) else str(error)
        path.write_bytes(whole)
        print(json.dumps([path.name, place, outcome]), flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2], int(sys.argv[3]))
