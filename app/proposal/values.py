"""What a sample shows of one column."""

import re
from contextlib import suppress
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ..data.decoding.arrays import BadValueError, flatten, is_list, is_text
from ..data.decoding.numbers import MISSING, as_numbers
from ..data.decoding.text_lists import split_lists

_SEPARATORS = ("|", ";", "^", ",", " ")
_TIME = re.compile(r"(\d{4}([-/])\d\d\2\d\d|\d\d?([-/. ])(\d\d?|[A-Z][a-z]{2})\3\d{4})($|[ T]\d\d?:)")
_NUMBER = r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?"
_DECIMAL_COMMA = r"^[-+]?\d+(,\d+)?([eE][-+]?\d+)?$"


class Values:
    def __init__(self, name: str, pieces: list[pa.Array], separator: str | None = None, comma: bool = False) -> None:
        """`comma` says that a comma between digits is a decimal mark."""
        self.name, self.is_list, self.fault = name, False, ""
        self.held: str | None = None
        """`map` or `vector`, if the cells were such objects."""
        lengths, elements = [], []
        for piece in pieces:
            if is_text(piece.type):
                piece = _tidied(piece, comma)
            try:
                lists = split_lists(piece, separator)
            except BadValueError as error:
                lists, self.fault = piece, str(error)
            counts, parts = flatten(lists)
            self.is_list |= is_list(piece.type) or counts.max(initial=0) > 1
            lengths.append(counts)
            elements.append(parts.cast(pa.large_string()))
        self.lengths, self._elements = np.concatenate(lengths), pa.concat_arrays(elements)

    @cached_property
    def words(self) -> set[str]:
        """Of its name, in the singular."""
        words = re.findall(r"[A-Z]{2,}(?![a-z]{2})|[A-Z]?[a-z]+|[A-Z]|\d+", self.name)
        return {word.lower().removesuffix("s") if len(word) > 2 else word.lower() for word in words}

    @cached_property
    def _coded(self) -> pa.DictionaryArray:
        return self._elements.dictionary_encode()

    @cached_property
    def counts(self) -> dict[str, int]:
        """How often each value occurs. 42.0 is 42."""
        tally = np.bincount(self._coded.indices.drop_null().to_numpy()).tolist()
        counts: dict[str, int] = {}
        for value, count in zip(self._coded.dictionary.to_pylist(), tally, strict=True):
            if value not in MISSING:
                key = value.removesuffix(".0")
                counts[key] = counts.get(key, 0) + count
        return counts

    @cached_property
    def codes(self) -> np.ndarray:
        """For a column of single values, a number for each row's. A gap is 0."""
        codes = np.zeros(len(self.lengths), np.int64)
        codes[self.lengths > 0] = self._coded.indices.fill_null(-1).to_numpy() + 1
        return codes

    @cached_property
    def is_time(self) -> bool:
        return bool(self.counts) and all(_TIME.match(value) for value in self.counts)

    @cached_property
    def elements(self) -> np.ndarray | None:
        """As numbers, with NaN for a gap. None if they are words, or codes such as 007."""
        with suppress(BadValueError):
            numbers = as_numbers(self._elements).to_numpy(zero_copy_only=False)
            if not any(re.match(r"0\d|\d+e\d{3}", value) for value in self.counts):
                return numbers
        return None

    @cached_property
    def numbers(self) -> np.ndarray:
        """Without the gaps."""
        return np.empty(0) if self.elements is None else self.elements[~np.isnan(self.elements)]

    @cached_property
    def widths(self) -> np.ndarray:
        """The distinct lengths of the rows that are not empty."""
        return np.unique(self.lengths[self.lengths > 0])

    @property
    def texts(self) -> list[str | None]:
        return self._elements.to_pylist()

    @property
    def is_whole(self) -> bool:
        return bool((self.numbers == np.floor(self.numbers)).all())

    @property
    def total(self) -> int:
        return sum(self.counts.values())

    def share_matching(self, pattern: str) -> float:
        return sum(count for value, count in self.counts.items() if re.search(pattern, value)) / max(self.total, 1)

    def overlap(self, other: "Values") -> float:
        """The share of one's values that the other has about as often: 1 for the same distribution."""
        mine, theirs = self.total, other.total
        shared = self.counts.keys() & other.counts.keys()
        return sum(min(self.counts[value] / mine, other.counts[value] / theirs) for value in shared)


def _tidied(text: pa.Array, comma: bool) -> pa.Array:
    text = pc.utf8_trim_whitespace(text)
    text = pc.if_else(pc.equal(text, ""), None, text)
    return pc.replace_substring_regex(text, r"^([-+]?\d+),(\d+([eE][-+]?\d+)?)$", r"\1.\2") if comma else text


def has_decimal_commas(values: Values) -> bool | None:
    """None if it is all numbers, but its commas might as well part thousands."""
    if not values.share_matching(",") or values.share_matching(_DECIMAL_COMMA) < 1:
        return False
    return None if values.share_matching(r"^[-+]?\d{1,3}(,\d{3})?$") == 1 else True


def separator_in(values: Values) -> str | None:
    """A mark in many values, whose parts repeat far more than the values do."""
    for mark in _SEPARATORS:
        grouped = values.share_matching(rf"^\W?\d{{1,3}}({re.escape(mark)}\d{{3}})*([.,]\d+)?$") == 1 and mark in ", "
        if values.share_matching(rf"\S{re.escape(mark)}\s*\S") > 0.02 and not values.is_time and not grouped:
            parts = {part.strip() for value in values.counts for part in value.split(mark)}
            numeric = all(re.fullmatch(_NUMBER, part) for part in parts if part)  # Not a range, such as 18 - 24.
            if mark == "|" or numeric or (mark != " " and 2 * len(parts) < len(values.counts)):
                return mark
    return None
