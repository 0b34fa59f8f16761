"""The loader that MLflow calls. Its model takes and gives pandas frames, and answers the server's requests."""

import functools
import io
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from ...data.formats.json_values import JsonObjects
from ...errors import EmbankError
from .requests import CSV, JSON, PARQUET, Requests
from .scorer import Scorer


class _Model:
    """An export as MLflow's `pyfunc` flavour wants it."""

    def __init__(self, folder: str) -> None:
        self._scorer = Scorer(folder)
        self._requests = Requests(self._scorer.config)

    def predict(self, frame: Any, params: dict[str, Any] | None = None) -> Any:
        """Return the scores of a pandas frame, as a frame."""
        return self._scorer.predict(self._table_of(frame)).to_pandas()

    def answer(self, body: bytes, content_type: str) -> Any:
        """Return the scores of a request's body, as a pandas frame."""
        return self._scorer.predict(self._requests.read(body, content_type)).to_pandas()

    def _table_of(self, frame: Any) -> pa.Table:
        if self._is_folded(frame):
            inputs = {str(name): frame[name].iloc[0] for name in frame.columns}
            return self._requests.table_of(self._requests.samples_in(inputs))
        arrays = {str(name): _typed(frame[name]) for name in frame.columns}
        mixed = {name: list(map(_as_json, frame[name])) for name in frame.columns if arrays[str(name)] is None}
        objects = JsonObjects([dict(zip(mixed, row, strict=True)) for row in zip(*mixed.values(), strict=True)])
        cells = {column: values for column in self._requests.columns if (values := objects.values(column))}
        of_mixed = self._requests.table_of(cells)
        typed = {name: array for name, array in arrays.items() if array is not None}
        return pa.table(typed | dict(zip(of_mixed.column_names, of_mixed.columns, strict=True)))

    def _is_folded(self, frame: Any) -> bool:
        """Return whether a frame is the single row that MLflow makes of a dict of lists of strings."""
        if len(frame) != 1:
            return False
        cells = [frame[name].iloc[0] for name in frame.columns]
        are_strings = all(type(cell) is list and all(type(value) is str for value in cell) for cell in cells)
        return are_strings and len(set(map(len, cells))) == 1 and any(map(self._requests.is_single, frame.columns))


def _typed(series: Any) -> pa.Array | None:
    """Return a series as an Arrow array, or None if it has mixed types, ids beyond 64 bits, or maps."""
    if series.dtype == object and any(isinstance(cell, dict) or _is_map(cell) for cell in series):
        return None
    with suppress(pa.ArrowException, OverflowError, TypeError, UnicodeError):
        return pa.array(series, from_pandas=True)
    return None


def _is_map(cell: Any) -> bool:
    """Return whether a cell is a list of pairs, which is how Arrow gives pandas a map."""
    return type(cell) is list and len(cell) > 0 and type(cell[0]) is tuple


def _as_json(value: Any) -> Any:
    """Return a cell as the JSON reader would give it, with numbers as text."""
    if isinstance(value, dict) or _is_map(value):
        return {str(key): _as_json(item) for key, item in dict(value).items()}
    if isinstance(value, list | tuple | np.ndarray):
        return list(map(_as_json, value))
    if isinstance(value, bytes):
        return value  # Which that reader refuses.
    if pd.isna(value):
        return None
    whole = isinstance(value, bool | np.bool_) or (isinstance(value, float) and abs(value) <= 2**53 and value % 1 == 0)
    return str(int(value) if whole else value)


def _invocations(
    server: Any, others: Callable[..., Any], data: Any, content_type: str, model: Any, input_schema: Any
) -> Any:
    """Answer a request for one of our models, and pass any other to `others`, the server's own function.

    That function reads a request through pandas, which turns the id `007` into 7, a country `NA` into a null, and long
    ids beside a null into floats.
    """
    own, (kind, *options) = getattr(model, "_model_impl", None), (content_type or "").replace(" ", "").split(";")
    is_plain = kind in (JSON, CSV, PARQUET) and all(option.lower() == "charset=utf-8" for option in options)
    if not (isinstance(own, _Model) and is_plain):
        return others(data, content_type, model, input_schema)
    try:
        scores = own.answer(data.encode() if isinstance(data, str) else data, kind)
    except EmbankError as error:
        raise server.MlflowException.invalid_parameter_value(str(error)) from None
    server.predictions_to_json(scores, answer := io.StringIO())
    return server.InvocationsResponse(answer.getvalue(), 200, JSON)


def _load_pyfunc(folder: str) -> _Model:
    """Load an export. MLflow calls this by its name. In a scoring server, it also installs `_invocations`."""
    server: Any = sys.modules.get("mlflow.pyfunc.scoring_server")
    if server and getattr(server.invocations, "func", None) is not _invocations:
        server.invocations = functools.partial(_invocations, server, server.invocations)
    return _Model(folder)
