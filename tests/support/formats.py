"""Writes the same rows in each format, with the libraries that users write them with."""

import bz2
import gzip
import json
import lzma

import pyarrow as pa
import pyarrow.parquet as pq
from pyarrow import feather, orc

from app.config import build_config
from app.data.batch import Batch
from app.data.dataset import open_dataset
from app.data.listing.discovery import list_files
from app.data.reader import Reader
from app.distributed.process_group import ProcessGroup, World


def as_csv(table, spell_list=repr, **options):
    """As pandas writes it, so integers beside a null become 42.0."""
    frame = table.to_pandas()
    for field in table.schema:
        if pa.types.is_list(field.type):
            frame[field.name] = [None if x is None else spell_list(x) for x in table[field.name].to_pylist()]
    return frame.to_csv(index=False, **options).encode()


def as_json_lines(table):
    """As Spark writes it, without the nulls."""
    rows = ({key: value for key, value in row.items() if value is not None} for row in table.to_pylist())
    return "".join(json.dumps(row) + "\n" for row in rows).encode()


def _in_memory(write):
    def written(table):
        write(table, sink := pa.BufferOutputStream())
        return sink.getvalue().to_pybytes()

    return written


def _stream(table, sink):
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table, max_chunksize=100)


FORMATS = {
    "parquet": _in_memory(pq.write_table),
    "feather": _in_memory(lambda table, sink: feather.write_feather(table, sink, chunksize=70)),
    "arrows": _in_memory(_stream),
    "orc": _in_memory(lambda table, sink: orc.write_table(table, sink, stripe_size=1024, batch_size=100)),
    "csv": as_csv,
    "csv.gz": lambda table: gzip.compress(as_csv(table, json.dumps)),
    "tsv.bz2": lambda table: bz2.compress(as_csv(table, sep="\t")),
    "txt.xz": lambda table: lzma.compress(as_csv(table, sep=";", decimal=",")),
    "jsonl": as_json_lines,
    "json.zst": lambda table: pa.compress(as_json_lines(table), "zstd", asbytes=True),
}


def save(table, folder, kind, name="rows"):
    (path := folder / f"{name}.{kind}").write_bytes(FORMATS[kind](table))
    return path


def dataset_of(path, data=None, tables=None, overrides=()):
    """By default, of the label `y` and the id column `id`."""
    tree = {
        "run": {"dir": str(path.parent / "_run")},
        "data": {"train": str(path), "label": "y", "shuffle": False, **(data or {})},
        "tables": tables or {"t": {"dim": 2, "features": ["id"]}},
        "train": {"batch_size": 10**7},
    }
    config = build_config(tree, overrides)
    return open_dataset(config, list_files("data.train", config.data.train))


def samples_in(dataset, training=True):
    groups = dataset.train if training else dataset.eval
    return Batch.concat(
        [x.batch for x in Reader(dataset.config, groups, ProcessGroup(World(), "test"), training=training)]
    )


def read(path, data=None, tables=None, overrides=()):
    return samples_in(dataset_of(path, data, tables, overrides))


def bags_of(batch, feature=0):
    offsets, features = batch.ids.offsets, batch.ids.lengths.shape[1]
    return [
        batch.ids.values[offsets[at] : offsets[at + 1]].tolist() for at in range(feature, len(offsets) - 1, features)
    ]
