"""`export.json`: what an export holds, and which of a table's files has an id."""

import dataclasses
import hashlib
import json
import re
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from app.config import Config, build_config
from app.config.fitted import Fitted
from app.errors import InputError
from app.hashing import PARTITIONS, U64, mix
from app.jit import kernel

VERSION = 1
DESCRIPTION, MODEL, CODE = "export.json", "model.safetensors", "code"
Precision = Literal["float32", "float16", "int8"]
PARTITION_BITS = PARTITIONS.bit_length() - 1
_FILE_BYTES = 64 * 2**20
_LONGEST_NAME = 150


@dataclass(frozen=True)
class Table:
    name: str
    dim: int
    rows: int
    """In the whole model, also for a delta."""
    named: bool
    """Whether its ids are written as strings."""
    whole: bool
    """False if it has only the rows that have changed."""
    expired_through: int
    """Rows of this step or an earlier one are gone."""
    file_bytes: list[int] = dataclasses.field(default_factory=list)

    @property
    def bits(self) -> int:
        """It is to be written as two to this many files."""
        return (self.rows * (4 * self.dim + 24) // _FILE_BYTES).bit_length()

    @property
    def stored_bits(self) -> int:
        """It was written as two to this many files."""
        return len(self.file_bytes).bit_length() - 1

    def path(self, number: int) -> str:
        return f"tables/{file_name(self.name)}/part-{number:05d}.parquet"


@dataclass(frozen=True)
class Description:
    model: str
    """Names the model that was trained up to `step`."""
    step: int
    base: dict[str, Any] | None
    """The `model` and `step` that a delta applies to."""
    dtype: Precision
    settings: dict[str, Any]
    fitted: Fitted
    dense_sha256: str
    tables: list[Table]

    @property
    def config(self) -> Config:
        tree = self.settings | {"data": {"train": "none"} | self.settings["data"]}
        return dataclasses.replace(build_config(tree), fitted=self.fitted)

    def encode(self) -> bytes:
        return (json.dumps({"version": VERSION, **dataclasses.asdict(self)}, indent=1) + "\n").encode()

    @staticmethod
    def decode(content: bytes, shown: str) -> "Description":
        try:
            fields = json.loads(content)
            if (version := fields.pop("version")) > VERSION:
                raise InputError(
                    f"{shown} has export format version {version}, and this Embank reads up to {VERSION}. Upgrade it."
                )
            tables = [Table(**table) for table in fields["tables"]]
            return Description(**fields | {"fitted": Fitted.from_stored(fields["fitted"]), "tables": tables})
        except (ValueError, KeyError, TypeError, AttributeError):
            raise damaged(shown) from None


def damaged(shown: object) -> InputError:
    return InputError(f"{shown} is missing, or is not as it was exported. Copy the export again, or export anew.")


def file_name(name: str) -> str:
    """The name itself, unless it could leave its folder or is too long."""
    safe = re.sub(r"^\.|[/\\%\0-\x1f\ud800-\udfff]", lambda match: f"%{ord(match[0]):02X}", name)
    if 0 < len(safe.encode()) <= _LONGEST_NAME:
        return safe
    return f"{safe[:30]}%%{hashlib.sha256(safe.encode()).hexdigest()[:16]}"


def files_of(ids: np.ndarray, bits: int) -> np.ndarray:
    """Each id's file. One more bit splits every file in two, and the first bits are the id's partition."""
    return _files_of(np.require(ids, np.int64, ["C", "A", "W"]), bits)


def overlapping(number: int, bits: int, other_bits: int) -> range:
    """The files of a split by `other_bits` that share ids with one file of a split by `bits`."""
    first = (number << other_bits) >> bits
    stop = ((number + 1) << other_bits) >> bits
    return range(first, max(first + 1, stop))


@kernel
def _files_of(ids: np.ndarray, bits: int) -> np.ndarray:
    files = np.empty(len(ids), np.int64)
    for i in range(len(ids)):
        hashed = mix(U64(ids[i]))
        files[i] = (hashed << U64(64 - PARTITION_BITS) | hashed >> U64(PARTITION_BITS)) >> U64(1) >> U64(63 - bits)
    return files
