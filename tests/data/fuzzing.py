"""Feeds damaged input to the parsers of text: `python -m tests.data.fuzzing SEED CASES`.

Each case must give a result or an InputError, within a cap on memory and time.
"""

import faulthandler
import json
import logging
import random
import re
import resource
import sys
import tempfile
from collections import Counter
from pathlib import Path

import psutil
import pyarrow as pa

from app.config import load_config
from app.data.decoding.decoder import Decoder
from app.data.frames import records_in
from app.data.reading.files import GroupReader
from app.errors import InputError
from app.proposal.writing import propose_config
from app.serving.runtime.requests import CSV, JSON, Requests
from tests.support.formats import dataset_of

MEMORY_BYTES, CASE_SECONDS = 2 * 2**30, 120  # The first case of a kind may compile kernels.
DATA = {"dense": ["x", "v"], "list_separator": "|", "transforms": {"x": "standardise"}}
TABLES = {"t": {"dim": 2, "features": ["id", "seen", "tags"], "weights": {"seen": "w"}}}
ROWS = [
    {"y": 1, "x": 1.5, "v": [1, 2], "id": "Zürich", "seen": [1, 2], "w": [0.5, 2], "tags": {"a": 1}},
    {"y": 0, "x": None, "v": {"type": 0, "size": 2, "indices": [1], "values": [3]}, "id": 7, "seen": "a|b", "w": "1|2"},
]
TEXT = (
    'y,x,v,id,seen,w,tags\n1,1.5,"[1, 2]",Zürich,"[\'a\', ""b\\n""]",[1. 2.],"{""a"": 1}"\n'
    "0,NA,3|4,2024-01-31T10:00:00.50Z,7.0,1,\"[('b', 2.0)]\"\n"
)
CONFIG = "data: &d {train: a, label: [y], dense: [x]}\ntables:\n  t: {dim: 2, features: [id], buckets: [1, 2e3]}\n"
PIECES = [
    *(bytes([letter]) for letter in b"\"',;|\t\n\r\\[]{}():-+.e09 \0\x1a\x81\xff"),
    *(b"\xef\xbb\xbf", b"\xff\xfe", b"\\ud800", b"\\N{", b"...", b"null", b"NaN", b"1e999", b"true", b"9" * 5000),
    *(
        b"[" * 3000,
        b'{"a":' * 2000,
        b"[]",
        b"{}",
        b"-1",
        b"0001-01-01",
        b"!!set ",
        b"*d",
        b"<<: ",
        b"1.0E15",
        b"99999999999",
    ),
]


VALUE = re.compile(rb'-?[\d.]+|null|"[^"]*"|\[[^][]*\]|\{[^{}]*\}')
VALUES = [
    *(
        b"null",
        b"true",
        b"-1",
        b"0",
        b"2.5",
        b"1e999",
        b"NaN",
        b"9" * 30,
        b'""',
        b'"\\ud800"',
        b'"values"',
        b'"[1, ...]"',
    ),
    *(
        b"[]",
        b"[[]]",
        b"[null]",
        b'[1, "a"]',
        b"[{}]",
        b"{}",
        b'{"a": null}',
        b'{"a": {}}',
        b'{"type": 1, "values": 2}',
    ),
]


def damaged(content, rng):
    """Half of the time, a value is swapped for another, which gets past the syntax."""
    if rng.random() < 0.5 and (found := VALUE.search(content, rng.randrange(len(content)))):
        return content[: found.start()] + rng.choice(VALUES) + content[found.end() :]
    content = bytearray(content)
    for _ in range(rng.choice([1, 1, 2, 4])):
        at, size = rng.randrange(len(content) + 1), rng.choice([0, 1, 1, 3, 20])
        start = rng.randrange(len(content) + 1)
        content[at : at + size] = rng.choice([rng.choice(PIECES), rng.choice(PIECES), b"", content[start : start + 12]])
    return bytes(content)


def parsers(folder):
    """By name: a whole input, and what reads it."""

    def saved(content):
        (folder / "a").write_bytes(content)
        return folder / "a"

    def read_file(content, **data):
        dataset = dataset_of(saved(content), DATA | data, TABLES)
        decoder = Decoder(dataset.config)
        for group in dataset.train:
            list(map(decoder.decode, GroupReader(decoder.columns).pieces(group)))
        return dataset.config

    lines = "\n".join(map(json.dumps, ROWS)).encode()
    config = read_file(lines)
    decoder, requests = Decoder(config, "score"), Requests(config)

    def decode(table):
        list(map(decoder.decode, records_in(table, decoder.columns)))

    def cell_of(name, encoding="latin-1"):
        others = dict.fromkeys(ROWS[0], pa.nulls(1))
        return lambda content: decode(pa.table(others | {name: [content.decode(encoding) if encoding else content]}))

    yield "CSV", TEXT.encode(), read_file
    yield "UTF-16", TEXT.encode("utf-16"), read_file
    yield "JSON Lines", lines, read_file
    yield "init on CSV", TEXT.encode(), lambda content: propose_config(str(saved(content)), ["y"], [], [], None)
    yield "init on JSON", lines, lambda content: propose_config(str(saved(content)), ["y"], [], [], None)
    yield "config", CONFIG.encode(), lambda content: load_config(saved(content))
    yield "CSV with bad rows", TEXT.encode(), lambda content: read_file(content, max_bad_rows=1)
    yield "list in a cell", b"['1', \"\\u0032\", 3.0]", cell_of("id")
    yield "list in bytes", b"['1', \"\\u0032\", 3.0]", cell_of("id", None)
    yield "vector in a cell", json.dumps(ROWS[1]["v"]).encode(), cell_of("v")
    yield "map in a cell", b"[('a', 0.5), ('b', 2)]", cell_of("tags")
    yield "CSV request", TEXT.encode(), lambda body: decode(requests.read(body, CSV))
    split = {"columns": list(ROWS[0]), "data": [list(ROWS[0].values())]}
    for layout, content in {"dataframe_records": ROWS, "dataframe_split": split, "inputs": ROWS[0]}.items():
        yield layout, json.dumps({layout: content}).encode(), lambda body: decode(requests.read(body, JSON))


def main(seed, cases):
    logging.disable()
    outcomes = Counter()
    with tempfile.TemporaryDirectory() as folder:
        every = list(parsers(Path(folder)))
        resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + MEMORY_BYTES,) * 2)
        for name, whole, parse in every:
            parse(whole)
            for case in range(cases):
                content = damaged(whole, random.Random(f"{seed} {name} {case}"))
                faulthandler.dump_traceback_later(CASE_SECONDS, exit=True)
                try:
                    parse(content)
                    outcomes[f"{name}: read"] += 1
                except InputError:
                    outcomes[f"{name}: refused"] += 1
                except Exception as error:
                    print(f"{name}: {error!r:.200} on {content!r:.400}", file=sys.stderr)
                    outcomes["failed"] += 1
    print(json.dumps(outcomes))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
