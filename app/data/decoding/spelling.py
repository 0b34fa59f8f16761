"""Gives each id one spelling, so that it is the same id in any format or request. This is cell rule 2.

Under rule 1 only a CSV file's cells were tidied, so `10.0` there and `"10.0"` in a request were two ids.
"""

import string
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ...kernels.jit import kernel
from .arrays import (
    BadValueError,
    bytes_and_offsets,
    is_list,
    is_text,
    is_time,
    map_elements,
    plain,
    text_buffer,
    unwrapped,
)
from .ids import spelled
from .numbers import missing_to_null

ROUNDED_ID = r"^-?\d([.,]\d+)?[eE]\+\d+$"
"""How a spreadsheet shows a long integer."""
_TEXT, _BYTES, _FIXED_BYTES = range(3)
_UUID_BYTES, _UUID_LETTERS = 16, 36
_MINUS, _POINT, _ZERO, _NINE, _COLON, _SPACE, _PLUS, _T, _Z, _E = b"-.09: +TZE"
_HEX = np.frombuffer(b"0123456789abcdef", np.uint8)
_IS_HEX = np.isin(np.arange(256), list(b"0123456789abcdefABCDEF"))
_PLAIN_LETTERS = (string.ascii_letters + "_").encode()
_LOWER_CASE = 0x20
_TRUE, _FALSE = (
    tuple(int.from_bytes(word) for word in words.split()) for words in (b"true True TRUE", b"false False FALSE")
)
_UTC, _MIDNIGHT = np.frombuffer(b"+00:00", np.uint8), np.frombuffer(b" 00:00:00", np.uint8)
_DATE_LETTERS, _TIME_LETTERS = 10, 19


def rounded_id_problem(text: str) -> str:
    """Return the problem and remedy for an id that matches `ROUNDED_ID`."""
    return f"the id {text!r} may have lost digits. Save the ids in full, as text"


def respell_ids(array: pa.Array, integers: bool = False) -> pa.Array:
    """Return a column of ids, or of lists of ids, with each id in its canonical spelling.

    For example, `42.0` becomes `42`. An empty id becomes null, and so does a word such as NA if the ids are known to be
    `integers`.
    """
    array = plain(array)
    kind = unwrapped(array.type.value_type) if is_list(array.type) else array.type
    if not (is_text(kind) or is_time(kind) or pa.types.is_decimal(kind)):
        return array
    if (stored := text_buffer(array)) and _needs_nothing(*stored, integers):
        return array
    if is_list(array.type):
        return map_elements(array, lambda elements: _respell(elements, integers))
    return _respell(array, integers)


def _needs_nothing(strings: pa.Array, content: bytes, integers: bool) -> bool:
    """Return whether the strings hold only digits or plain codes, as most do, which respelling would not change."""
    letters = content.translate(None, b"0123456789-")
    if letters:
        is_plain = not integers and not letters.translate(None, _PLAIN_LETTERS)
        may_be_uuid = b"-" in content and letters != letters.lower()  # Or 0E-10.
        if not is_plain or may_be_uuid or any(word in letters.lower() for word in (b"true", b"false")):
            return False
    return pc.min(pc.binary_length(strings)).as_py() != 0


def _respell(values: pa.Array, integers: bool) -> pa.Array:
    """Respell a flat array of ids."""
    if is_time(values.type):
        values = spelled(values)
    elif pa.types.is_decimal(values.type):
        values = pa.array([None if x is None else format(x, "f") for x in values.to_pylist()], pa.string())
    if values.type in (pa.string(), pa.large_string()):
        values, source = pc.utf8_trim_whitespace(values), _TEXT
        if not pc.all(pc.string_is_ascii(values), min_count=0).as_py():
            values = pc.utf8_normalize(values, form="NFC")  # macOS stores an accent apart from its letter.
    else:
        source = _FIXED_BYTES if pa.types.is_fixed_size_binary(values.type) else _BYTES
    data, offsets = bytes_and_offsets(values)
    if source == _TEXT and _PLUS in data:
        _refuse_rounded(values)
    if source == _TEXT and _E in data and _POINT in data:
        data, offsets = bytes_and_offsets(_without_exponents(values))
    room = len(data) + (0 if source == _TEXT else len(data) // _UUID_BYTES * (_UUID_LETTERS - _UUID_BYTES))
    text, ends = np.empty(room, np.uint8), np.zeros_like(offsets)
    _write_all(data, offsets, source, text, ends)
    present = np.diff(ends) > 0
    if values.null_count:
        present &= values.is_valid().to_numpy(zero_copy_only=False)
    buffers = [None if present.all() else pa.array(present).buffers()[1], pa.py_buffer(ends), pa.py_buffer(text)]
    result = pa.Array.from_buffers(pa.large_string() if source == _TEXT else pa.large_binary(), len(values), buffers)
    if integers and text[: ends[-1]].max(initial=0) > _NINE:
        return missing_to_null(result)
    return result


def _refuse_rounded(text: pa.Array) -> None:
    """Raise BadValueError for an id such as 1.23E+17, which a spreadsheet has rounded."""
    if (at := pc.index(pc.match_substring_regex(text, ROUNDED_ID), True).as_py()) >= 0:
        raise BadValueError(at, rounded_id_problem(text[at].as_py()))


def _without_exponents(text: pa.Array) -> pa.Array:
    """Write out numbers such as 1.2345678E7.

    Java, and so Spark, prints a double from ten million up that way, with every digit.
    """
    printed = pc.match_substring_regex(text, r"^-?[1-9]\.\d{1,16}E([7-9]|1[0-5])$").fill_null(False)
    digits = [format(Decimal(value), "f") for value in text.filter(printed).to_pylist()]
    return pc.replace_with_mask(text, printed, pa.array(digits, text.type))


@kernel
def _write_all(data: np.ndarray, offsets: np.ndarray, source: int, text: np.ndarray, ends: np.ndarray) -> None:
    """Write each value's canonical spelling into `text`, and the offsets into `ends`."""
    at = 0
    for i in range(len(offsets) - 1):
        start, stop = offsets[i], offsets[i + 1]
        if source != _TEXT and stop - start == _UUID_BYTES and not _is_text(data, start, stop, source == _BYTES):
            at = _write_uuid(data, start, text, at)
        else:
            for k in range(stop - start):
                text[at + k] = data[start + k]
            at = _tidy(text, at, at + stop - start)
        ends[i + 1] = at


@kernel
def _is_text(data: np.ndarray, start: int, stop: int, may_be_utf8: bool) -> bool:
    """Return whether these bytes are text, and so not a binary UUID.

    Some Parquet writers store strings as bytes. A standard UUID always has a byte beyond ASCII.
    """
    expected = 0  # Continuation bytes.
    for at in range(start, stop):
        byte = data[at]
        if (0x80 <= byte < 0xC0) != (expected > 0) or byte < _SPACE or byte > (0xF4 if may_be_utf8 else 0x7E):
            return False
        expected = expected - 1 if expected else int(byte >= 0xC0) + int(byte >= 0xE0) + int(byte >= 0xF0)
    return expected == 0


@kernel
def _write_uuid(data: np.ndarray, start: int, text: np.ndarray, at: int) -> int:
    """Write 16 bytes as a UUID's 36 letters at `text[at]`, and return where they end."""
    for k in range(_UUID_BYTES):
        if k in (4, 6, 8, 10):
            text[at] = _MINUS
            at += 1
        text[at], text[at + 1] = _HEX[data[start + k] >> 4], _HEX[data[start + k] & 15]
        at += 2
    return at


@kernel
def _tidy(text: np.ndarray, start: int, stop: int) -> int:
    """Respell one value in place, and return its new end."""
    size = stop - start
    if size == _UUID_LETTERS and _is_uuid(text, start):
        for at in range(start, stop):
            text[at] |= _LOWER_CASE  # Digits and dashes have that bit already.
        return stop
    if size >= _TIME_LETTERS and _is_time(text, start):
        return _tidy_time(text, start, stop)
    if size in (4, 5) and text[start] > _NINE:
        word = 0
        for at in range(start, stop):
            word = word << 8 | text[at]
        if word in _TRUE or word in _FALSE:
            text[start] = _ZERO + (word in _TRUE)
            return start + 1
    return _tidy_number(text, start, stop) if size > 2 else stop


@kernel
def _is_uuid(text: np.ndarray, start: int) -> bool:
    for k in range(_UUID_LETTERS):
        if not (text[start + k] == _MINUS if k in (8, 13, 18, 23) else _IS_HEX[text[start + k]]):
            return False
    return True


@kernel
def _is_time(text: np.ndarray, start: int) -> bool:
    for k in range(_TIME_LETTERS):
        letter = text[start + k]
        if k == _DATE_LETTERS:
            fits = letter in (_T, _SPACE)
        else:
            fits = letter == _MINUS if k in (4, 7) else letter == _COLON if k in (13, 16) else _ZERO <= letter <= _NINE
        if not fits:
            return False
    return True


@kernel
def _tidy_time(text: np.ndarray, start: int, stop: int) -> int:
    """Respell a time in place, and return its new end.

    2024-01-31T10:00:00.500Z becomes 2024-01-31 10:00:00.5, and midnight becomes its date alone.
    """
    seconds_end = start + _TIME_LETTERS
    text[start + _DATE_LETTERS] = _SPACE
    stop -= 1 if text[stop - 1] == _Z else len(_UTC) * _ends_with(text, stop, _UTC)
    if stop > seconds_end and text[seconds_end] == _POINT and _digits_end(text, seconds_end + 1, stop) == stop:
        while text[stop - 1] == _ZERO:
            stop -= 1
        stop -= stop == seconds_end + 1
    return start + _DATE_LETTERS if stop == seconds_end and _ends_with(text, stop, _MIDNIGHT) else stop


@kernel
def _tidy_number(text: np.ndarray, start: int, stop: int) -> int:
    """Respell a whole number in place, and return its new end.

    42.0 becomes 42. Both -0.0 and 0E-10, which is how a long decimal zero prints, become 0.
    """
    first = start + (text[start] == _MINUS)
    end = _digits_end(text, first, stop)
    if end == first or end + 1 >= stop:
        return stop
    is_zero = end == first + 1 and text[first] == _ZERO
    if text[end] == _POINT:
        for at in range(end + 1, stop):
            if text[at] != _ZERO:
                return stop
    elif not (is_zero and text[end] == _E and text[end + 1] == _MINUS and _digits_end(text, end + 2, stop) == stop):
        return stop
    if is_zero:
        text[start] = _ZERO
    return start + 1 if is_zero else end


@kernel
def _digits_end(text: np.ndarray, at: int, stop: int) -> int:
    while at < stop and _ZERO <= text[at] <= _NINE:
        at += 1
    return at


@kernel
def _ends_with(text: np.ndarray, stop: int, ending: np.ndarray) -> bool:
    for k in range(len(ending)):  # noqa: SIM110 - numba compiles no generator
        if text[stop - len(ending) + k] != ending[k]:
            return False
    return True
