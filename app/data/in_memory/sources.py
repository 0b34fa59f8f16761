"""Reads each kind of frame as a stream of Arrow tables."""

from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from ...errors import InputError
from ..columns import normalised_name
from .common_schema import with_common_schema
from .libraries import frame_kind

if TYPE_CHECKING:
    from .python_cells import ArrowColumn

Wanted = Callable[[str], bool]
"""Whether the column of this name is read."""


def read_frame(frame: Any, scratch: Path, columns: Sequence[str] | None = None) -> Generator[pa.Table, None, None]:
    """Yield a frame's rows in order, as one or more Arrow tables with the same schema.

    Args:
        frame: A value that `frame_kind` knows.
        scratch: A local folder, in which a Ray dataset's blocks wait until all their types are known.
        columns: The names that will be read, dotted for a struct's field; by default all. Other columns keep their
            names, for error messages, and are null.
    """
    names = None if columns is None else list(map(normalised_name, columns))

    def wanted(name: str) -> bool:
        return names is None or any(f"{other}.".startswith(f"{normalised_name(name)}.") for other in names)

    try:
        yield from _tables(frame, wanted, scratch)
    except (OSError, pa.ArrowException) as error:  # A dataset's file is missing or damaged, for example.
        raise InputError(f"Cannot read the frame: {error}") from error


def _tables(frame: Any, wanted: Wanted, scratch: Path) -> Iterator[pa.Table]:
    match frame_kind(frame):
        case "table":
            yield _from_arrow(frame, wanted)
        case "reader":
            yield _from_arrow(frame.schema.empty_table(), wanted)
            yield from (_from_arrow(batch, wanted) for batch in frame)
        case "dataset":
            yield from _from_dataset(frame, wanted)
        case "pandas":
            yield _from_pandas(frame, wanted)
        case "polars":
            yield _from_polars(frame, wanted)
        case "lazy_polars":
            yield from _from_lazy_polars(frame, wanted)
        case "ray":
            yield from with_common_schema(_from_ray(frame, wanted), scratch)


def _table(columns: Sequence["ArrowColumn"]) -> pa.Table:
    return pa.Table.from_arrays([array for _, array in columns], schema=pa.schema(field for field, _ in columns))


def _unread(name: str, rows: int) -> "ArrowColumn":
    return pa.field(name, pa.null()), pa.nulls(rows)


def _from_arrow(table: pa.Table | pa.RecordBatch, wanted: Wanted) -> pa.Table:
    pairs = zip(table.schema, table.columns, strict=True)
    return _table([(field, array) if wanted(field.name) else _unread(field.name, len(table)) for field, array in pairs])


def _from_dataset(dataset: Any, wanted: Wanted) -> Iterator[pa.Table]:
    names = dataset.schema.names
    yield _from_arrow(dataset.schema.empty_table(), wanted)
    for batch in dataset.to_batches(columns=list(filter(wanted, names))):
        yield _table([(batch.field(x), batch[x]) if wanted(x) else _unread(x, len(batch)) for x in names])


def _from_pandas(frame: Any, wanted: Wanted, first_row: int = 0) -> pa.Table:
    """Convert each column on its own, so that one which Arrow refuses spoils no other. A named index is a column."""
    named = [(str(name), series) for name, series in frame.items()]
    for level, name in enumerate(frame.index.names):
        if name is not None and str(name) not in dict(named):
            named.append((str(name), frame.index.get_level_values(level).to_series()))
    columns = []
    for name, series in named:
        columns += _from_series(name, series, first_row) if wanted(name) else [_unread(name, len(frame))]
    return _table(columns)


def _from_series(name: str, series: Any, first_row: int) -> list["ArrowColumn"]:
    from .python_cells import CONVERSION_ERRORS, arrow_column, convert_cells

    stored = series.dtype.categories.dtype if series.dtype.name == "category" else series.dtype
    if stored.name.startswith("interval"):  # The bins of `pd.cut` serve as text.
        series = series.astype("category").cat.rename_categories(str)
    if stored.name != "object":
        with suppress(*CONVERSION_ERRORS):
            return [arrow_column(name, pa.array(series, from_pandas=True))]
    return convert_cells(name, series.tolist(), first_row)


def _from_polars(frame: Any, wanted: Wanted) -> pa.Table:
    columns = []
    for series in frame.iter_columns():
        if not wanted(series.name):
            columns.append(_unread(series.name, len(frame)))
        elif series.dtype.is_object():  # Polars would give Arrow the objects' addresses.
            from .python_cells import convert_cells

            columns += convert_cells(series.name, series.to_list())
        else:
            too_wide = str(series.dtype) in ("Int128", "UInt128")  # Arrow has no such integers.
            array = (series.cast(str) if too_wide else series).to_arrow()
            columns.append((pa.field(series.name, array.type), array))
    return _table(columns)


def _from_lazy_polars(query: Any, wanted: Wanted) -> Iterator[pa.Table]:
    if any(dtype.is_object() for dtype in query.collect_schema().dtypes()):  # Only all its cells tell their type.
        yield _from_polars(query.collect(), wanted)
        return
    yield _from_polars(query.clear().collect(), wanted)
    yield from (_from_polars(batch, wanted) for batch in query.collect_batches(maintain_order=True))


def _from_ray(dataset: Any, wanted: Wanted) -> Iterator[pa.Table]:
    """Yield the dataset's blocks, whose types may differ. Ray keeps their order only when it is told to."""
    options, first_row = dataset.context.execution_options, 0
    callers_setting, options.preserve_order = options.preserve_order, True
    try:
        for block in dataset.iter_batches(batch_size=None, batch_format=None):
            is_pandas = frame_kind(block) == "pandas"
            table = _from_pandas(block, wanted, first_row) if is_pandas else _from_arrow(block, wanted)
            pairs = zip(table.schema, table.columns, strict=True)
            yield _table([column for pair in pairs for column in _without_ray_types(*pair, first_row)])
            first_row += len(table)
    finally:
        options.preserve_order = callers_setting


def _without_ray_types(field: pa.Field, array: pa.ChunkedArray, first_row: int) -> list["ArrowColumn"]:
    """Convert the extension types in which Ray Data keeps NumPy arrays and pickled objects."""
    from .python_cells import arrow_column, convert_cells

    name = getattr(field.type, "extension_name", "")
    if not name.startswith("ray.data."):
        return [(field, array)]
    if "tensor" not in name:
        return convert_cells(field.name, array.to_pylist(), first_row)
    storage = pa.chunked_array([chunk.storage for chunk in array.chunks], field.type.storage_type).combine_chunks()
    return [arrow_column(field.name, storage.field("data") if pa.types.is_struct(storage.type) else storage)]
