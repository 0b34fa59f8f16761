"""Writes the example data sets."""

import logging
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from ...errors import InputError

_ROW_GROUP = 8192


def write_split(folder: Path, train: pa.Table, evaluation: pa.Table, what: str) -> None:
    """Write train.parquet and eval.parquet, each whole or not at all. `what` names the data in the log."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for name, table in (("train", train), ("eval", evaluation)):
            unfinished = folder / f".{name}.partial"
            pq.write_table(table, unfinished, row_group_size=_ROW_GROUP, compression="zstd")
            unfinished.replace(folder / f"{name}.parquet")
    except OSError as error:
        raise InputError(f"Cannot write to {folder}: {error.strerror}. Use a folder that you can write to.") from None
    logging.getLogger(__name__).info(
        "Wrote %s to %s: %s rows to train on, %s to evaluate.", what, folder, f"{len(train):,}", f"{len(evaluation):,}"
    )
