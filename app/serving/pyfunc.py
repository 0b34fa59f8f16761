"""The loader that MLflow calls. It takes and gives pandas frames."""

from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa

from app.errors import InputError
from app.serving.scorer import Scorer


class _Model:
    def __init__(self, folder: str) -> None:
        self._scorer = Scorer(folder)

    def predict(self, frame: Any, params: dict[str, Any] | None = None) -> Any:
        columns = {str(name): _column(str(name), frame[name]) for name in frame.columns}
        return self._scorer.predict(pa.table(columns)).to_pandas()


def _column(name: str, series: Any) -> pa.Array:
    """JSON may mix integers with strings, and has ids beyond int64. Both are taken as text."""
    with suppress(pa.ArrowException, OverflowError):
        return pa.array(series, from_pandas=True)
    try:
        return pa.array(list(map(_as_text, series)))
    except pa.ArrowException:
        raise InputError(f"The input's column {name!r} mixes lists and single values. Give every row a list.") from None


def _as_text(value: Any) -> Any:
    if isinstance(value, list | np.ndarray):
        return list(map(_as_text, value))
    if isinstance(value, dict):
        return {key: _as_text(item) for key, item in value.items()}
    if value is None or value != value:
        return None
    whole = isinstance(value, bool) or (isinstance(value, float) and value.is_integer())
    return str(int(value) if whole else value)


def _load_pyfunc(folder: str) -> _Model:
    return _Model(folder)
