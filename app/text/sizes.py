"""Byte counts as people write them: `64MiB`, `2GB`, `4096`."""

import math
import re
from fractions import Fraction

_UNITS = {"": 1, "b": 1} | {
    f"{prefix}{suffix}": base**power
    for power, prefix in enumerate("kmgt", start=1)
    for suffix, base in (("b", 1000), ("ib", 1024))
}


def parse_size(text: str) -> int | None:
    """Return the number of bytes in a size such as `64MiB`, or None if the text is not a size."""
    match = re.fullmatch(r"(\d{1,20}(?:\.\d{1,20})?) *([a-z]*)", text.strip().lower())
    if match is None or match[2] not in _UNITS:
        return None
    return int(Fraction(match[1]) * _UNITS[match[2]])


def format_size(size: float) -> str:
    """Format bytes in binary units, rounded up so that the text is enough when it is pasted into a config."""
    for unit in ("TiB", "GiB", "MiB", "KiB"):
        if size >= (scale := _UNITS[unit.lower()]):
            return f"{math.ceil(size / scale * 10) / 10:g}{unit}"
    return f"{math.ceil(size)}B"
