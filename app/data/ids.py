"""Arrow values as 64-bit ids: an integer is itself, and any other string is its XXH64."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from app.hashing import U64, xxh64
from app.jit import kernel

_MINUS, _ZERO, _NINE = b"-09"
_LARGEST = U64(2**64 - 1)


class BadValueError(Exception):
    """One value of an array is wrong. The caller knows the file and column to name."""

    def __init__(self, index: int, problem: str) -> None:
        super().__init__(problem)
        self.index = int(index)


def is_text(kind: pa.DataType) -> bool:
    plain = (pa.string(), pa.large_string(), pa.string_view(), pa.binary(), pa.large_binary(), pa.binary_view())
    return kind in plain or pa.types.is_fixed_size_binary(kind)


def is_number(kind: pa.DataType) -> bool:
    types = pa.types
    if types.is_dictionary(kind):
        return is_number(kind.value_type)
    return types.is_integer(kind) or types.is_floating(kind) or types.is_boolean(kind) or types.is_null(kind)


def is_id(kind: pa.DataType) -> bool:
    return is_id(kind.value_type) if pa.types.is_dictionary(kind) else is_number(kind) or is_text(kind)


def to_ids(array: pa.Array) -> np.ndarray:
    """The ids of a flat array that has no nulls."""
    if is_text(array.type):
        text = array.cast(pa.large_binary())
        _, offsets, data = text.buffers()
        ends = np.frombuffer(offsets, np.int64, len(text) + 1, text.offset * 8) if len(text) else [0]
        return _text_ids(np.frombuffer(data or b"", np.uint8).copy(), np.array(ends, np.int64))
    if pa.types.is_floating(array.type):
        return _whole_numbers(array.cast(pa.float64()).to_numpy())
    if array.type == pa.uint64():
        return array.to_numpy().view(np.int64)
    return pc.cast(array, pa.int64()).to_numpy()


def _whole_numbers(numbers: np.ndarray) -> np.ndarray:
    wrong = ~(np.abs(numbers) <= 2**53) | (numbers != np.floor(numbers))
    if wrong.any():
        at = wrong.argmax()
        raise BadValueError(at, f"{numbers[at]} is not an exact whole number. Store ids as integers or strings")
    return numbers.astype(np.int64)


@kernel
def _text_ids(data: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    ids = np.empty(len(offsets) - 1, np.int64)
    for i in range(len(ids)):
        start, stop = offsets[i], offsets[i + 1]
        negative = stop > start and data[start] == _MINUS
        first = start + 1 if negative else start
        # Only the one way that an integer prints counts: no "007", "-0" or "+7".
        spelled = first < stop and (data[first] != _ZERO or stop - start == 1)
        number = U64(0)
        for at in range(first, stop):
            digit = U64(data[at]) - U64(_ZERO)
            if not spelled or not _ZERO <= data[at] <= _NINE or number > (_LARGEST - digit) // U64(10):
                spelled = False
                break
            number = number * U64(10) + digit
        if spelled and not negative:
            ids[i] = np.int64(number)
        elif spelled and number <= U64(1) << U64(63):
            ids[i] = np.int64(U64(0) - number)
        else:
            ids[i] = np.int64(xxh64(data, start, stop))
    return ids
