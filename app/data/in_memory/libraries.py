"""Tells which library a frame comes from, without importing any of them."""

import sys
from typing import Literal

FrameKind = Literal["table", "reader", "dataset", "pandas", "polars", "lazy_polars", "ray"]
FRAME_KINDS = "an Arrow table or dataset, a pandas or Polars frame, or a ray.data.Dataset"
_CLASSES: list[tuple[str, str, FrameKind]] = [
    ("pyarrow", "Table", "table"),
    ("pyarrow", "RecordBatch", "table"),
    ("pyarrow", "RecordBatchReader", "reader"),
    ("pyarrow.dataset", "Dataset", "dataset"),
    ("pandas", "DataFrame", "pandas"),
    ("polars", "DataFrame", "polars"),
    ("polars", "LazyFrame", "lazy_polars"),
    ("ray.data", "Dataset", "ray"),
]


def frame_kind(value: object) -> FrameKind | None:
    """Return the kind of frame that a value is, or None. A library that was never imported cannot have made it."""
    for module, name, kind in _CLASSES:
        if isinstance(value, getattr(sys.modules.get(module), name, ())):
            return kind
    return None
