"""Arrow's many types, seen as rows that each hold some elements."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ..batch import offsets_of

_LISTS = (pa.ListType, pa.LargeListType, pa.FixedSizeListType, pa.ListViewType, pa.LargeListViewType)
_VIEWS = {pa.string_view(): pa.large_string(), pa.binary_view(): pa.large_binary()}


class BadValueError(Exception):
    """One value of an array is wrong. The caller knows the file and column to name."""

    def __init__(self, index: int, problem: str) -> None:
        super().__init__(problem)
        self.index = int(index)


def is_list(kind: pa.DataType) -> bool:
    """Return whether this is any of Arrow's list types, other than a map."""
    return isinstance(kind, _LISTS) and not pa.types.is_map(kind)


def is_text(kind: pa.DataType) -> bool:
    """Return whether this is any of Arrow's string or binary types."""
    plain_text = (pa.string(), pa.large_string(), pa.binary(), pa.large_binary(), *_VIEWS)
    return kind in plain_text or pa.types.is_fixed_size_binary(kind)


def is_time(kind: pa.DataType) -> bool:
    """Return whether this is a date or timestamp type."""
    return pa.types.is_date(kind) or pa.types.is_timestamp(kind)


def is_readable(kind: pa.DataType) -> bool:
    """Return whether a column of this type holds numbers, text or dates, singly or in lists."""
    kind, types = unwrapped(kind), pa.types
    kind = unwrapped(kind.value_type) if is_list(kind) else kind
    numbers = (types.is_integer, types.is_floating, types.is_decimal, types.is_boolean, types.is_null)
    return any(test(kind) for test in (*numbers, is_text, is_time))


def unwrapped(kind: pa.DataType) -> pa.DataType:
    """Return the type of the values inside a dictionary or extension type. Unlike `plain`, this keeps view types."""
    if isinstance(kind, pa.BaseExtensionType):
        return unwrapped(kind.storage_type)
    return unwrapped(kind.value_type) if pa.types.is_dictionary(kind) else kind


def plain(array: pa.Array) -> pa.Array:
    """Return the array without the wrappers that few Arrow kernels take: dictionaries, views and extension types."""
    if isinstance(array.type, pa.BaseExtensionType):
        return plain(array.storage)
    if pa.types.is_dictionary(array.type):
        return plain(array.dictionary).take(array.indices)
    return array.cast(_VIEWS[array.type]) if array.type in _VIEWS else array


def nulls_of(array: pa.Array) -> np.ndarray:
    """Return a boolean mask of the array's nulls."""
    return array.is_null().to_numpy(zero_copy_only=False)


def flatten(array: pa.Array) -> tuple[np.ndarray, pa.Array]:
    """Return each row's length, and all the elements. A single value is a list of one, and a null row is empty."""
    array = plain(array)
    if is_list(array.type):
        return pc.list_value_length(array).fill_null(0).to_numpy().astype(np.int64), plain(array.flatten())
    if array.null_count:
        return (~nulls_of(array)).astype(np.int64), array.drop_null()
    return np.ones(len(array), np.int64), array


def nest(lengths: np.ndarray, elements: pa.Array, like: pa.Array) -> pa.Array:
    """Undo `flatten`: return the elements as lists, which are null where `like` is."""
    mask = plain(like).is_null() if like.null_count or pa.types.is_dictionary(like.type) else None
    return pa.LargeListArray.from_arrays(offsets_of(lengths), elements, mask=mask)


def map_elements(array: pa.Array, change: Callable[[pa.Array], pa.Array]) -> pa.Array:
    """Apply `change` to the flattened elements, and return them as lists. A bad element is blamed on its row."""
    lengths, elements = flatten(array)
    with by_row(lengths):
        return nest(lengths, change(elements), array)


def rows_of(lengths: np.ndarray, elements: np.ndarray | int) -> np.ndarray:
    """Return the row that each of these element positions lies in."""
    return np.asarray(np.searchsorted(np.cumsum(lengths), elements, side="right"))


@contextmanager
def by_row(lengths: np.ndarray) -> Iterator[None]:
    """Change the index of a BadValueError in the block from an element's position to its row's."""
    try:
        yield
    except BadValueError as error:
        raise BadValueError(int(rows_of(lengths, error.index)), str(error)) from None


def bytes_and_offsets(text: pa.Array) -> tuple[np.ndarray, np.ndarray]:
    """Copy text into two arrays that a kernel can take: value `i` is `data[offsets[i]:offsets[i + 1]]`."""
    if not len(text):
        return np.empty(0, np.uint8), np.zeros(1, np.int64)
    text = text.cast(pa.large_binary())
    _, offsets, data = text.buffers()
    ends = np.frombuffer(offsets, np.int64, len(text) + 1, text.offset * 8)
    return np.frombuffer(data or b"", np.uint8)[ends[0] : ends[-1]].copy(), ends - ends[0]


def text_buffer(array: pa.Array) -> tuple[pa.Array, bytes] | None:
    """Return the strings that a column of strings, or of lists of them, is stored in, and all of their bytes.

    It serves to rule letters out at the speed of memory. For a slice, the result may hold more than the slice's own
    strings. For a column of any other type, it is None.
    """
    strings = array.values if is_list(array.type) else array
    if strings.type not in (pa.string(), pa.large_string()):
        return None
    return strings, bytes(strings.buffers()[2] or b"")
