"""One Arrow column as numbers, labels or bags of ids. A `BadValueError` gives the row at fault."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from app.data.ids import BadValueError, to_ids


@dataclass(frozen=True)
class Bags:
    lengths: np.ndarray  # int64 [rows]
    values: np.ndarray  # int64 [ids]
    weights: np.ndarray | None  # float32 [ids]


def is_list(kind: pa.DataType) -> bool:
    lists = (pa.ListType, pa.LargeListType, pa.FixedSizeListType, pa.ListViewType, pa.LargeListViewType)
    return isinstance(kind, lists)


def element_type(kind: pa.DataType) -> pa.DataType:
    return kind.value_type if is_list(kind) else kind


def flatten(array: pa.Array) -> tuple[np.ndarray, pa.Array]:
    """Each row's length and all the elements. A single value, even a null, is a list of one."""
    if is_list(array.type):
        lengths = pc.list_value_length(array).fill_null(0).to_numpy().astype(np.int64)
        return lengths, _plain(array.flatten())
    return np.ones(len(array), np.int64), _plain(array)


def row_of(lengths: np.ndarray, element: int) -> int:
    return int(np.searchsorted(np.cumsum(lengths), element, side="right"))


def _plain(array: pa.Array) -> pa.Array:
    if pa.types.is_dictionary(array.type):
        array = array.dictionary_decode()
    return array.cast(pa.large_binary()) if array.type in (pa.string_view(), pa.binary_view()) else array


def to_floats(array: pa.Array, null: float) -> np.ndarray:
    """Finite float32 numbers. `null` replaces a null; NaN there refuses it."""
    array = _plain(array)
    floats = array.cast(pa.float32(), safe=False).fill_null(null).to_numpy()
    if not (finite := np.isfinite(floats)).all():
        value = array[at := int(finite.argmin())].as_py()
        shown = "null" if value is None else value
        raise BadValueError(at, f"{shown} is not a finite float32 number. Replace it or drop the row")
    return floats


def to_labels(array: pa.Array) -> np.ndarray:
    labels = _plain(array).cast(pa.float64(), safe=False).fill_null(np.nan).to_numpy()
    if (wrong := (labels != 0) & (labels != 1)).any():
        value = array[at := int(wrong.argmax())].as_py()
        shown = "null" if value is None else value
        raise BadValueError(at, f"the label is {shown}. Make it 0 or 1, or drop the row")
    return labels.astype(np.float32)


def to_bags(ids: pa.Array, weights: pa.Array | None = None, rows: int | None = None) -> Bags:
    """Null ids are left out, with their weights. With `rows`, ids must lie in 0..rows-1."""
    lengths, elements = flatten(ids)
    weight_elements = None if weights is None else _weights_like(weights, lengths, ids)
    if elements.null_count:
        present = elements.is_valid()
        seen = np.concatenate([[0], np.cumsum(present.to_numpy(zero_copy_only=False))])
        lengths = np.diff(seen[np.cumsum(lengths)], prepend=0)
        elements = elements.filter(present)
        weight_elements = None if weight_elements is None else weight_elements.filter(present)
    try:
        values = to_ids(elements)
        if rows is not None and (outside := values.view(np.uint64) >= rows).any():
            value = elements[at := int(outside.argmax())].as_py()
            problem = f"the id {value!r:.80} is not in 0..{rows - 1}. Raise the table's `rows`, or remove that key"
            raise BadValueError(at, problem)
        return Bags(lengths, values, None if weight_elements is None else _to_weights(weight_elements))
    except BadValueError as error:
        raise BadValueError(row_of(lengths, error.index), str(error)) from None


def _to_weights(array: pa.Array) -> np.ndarray:
    try:
        return to_floats(array, null=np.nan)
    except BadValueError as error:
        raise BadValueError(error.index, f"its weight {error}") from None


def _weights_like(weights: pa.Array, id_lengths: np.ndarray, ids: pa.Array) -> pa.Array:
    """The weights' elements, one for each element of the ids. A null list of ids ignores its weights."""
    if is_list(ids.type) and ids.null_count:
        weights = weights.take(pa.array(np.arange(len(ids)), mask=ids.is_null().to_numpy(zero_copy_only=False)))
    lengths, elements = flatten(weights)
    if (differ := lengths != id_lengths).any():
        at = differ.argmax()
        raise BadValueError(at, f"{id_lengths[at]} ids have {lengths[at]} weights. Give one weight for each id")
    return elements
