"""Writes `predict`'s output, in the format that its name ends in."""

import codecs
import itertools
import shutil
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path

import pyarrow as pa

from ...data.reading.parquet_stream import write_stream
from ...errors import InputError
from ...text.uris import last_part
from .score_text import delimited_lines, header_line, json_lines

_GROUP_BYTES = 2**26
_FORMATS = {"csv": "csv", "tsv": "tsv", "jsonl": "jsonl", "ndjson": "jsonl"}
_COMPRESSIONS = {"gz": "gzip", "gzip": "gzip", "bz2": "bz2", "zst": "zstd"}
_OTHER_FORMATS = (
    *(
        "json",
        "txt",
        "tab",
        "psv",
        "xml",
        "html",
        "yaml",
        "yml",
        "xlsx",
        "xls",
        "ods",
        "orc",
        "avro",
        "arrow",
        "arrows",
    ),
    *("feather", "ipc", "npy", "npz", "pkl", "pickle", "pt", "h5", "hdf5", "db", "sqlite", "duckdb"),
    *("zip", "xz", "lz4", "tar", "tgz", "7z"),
)


@dataclass(frozen=True)
class ScoreFile:
    """The format and compression in which scores are written."""

    format: str = "parquet"
    compression: str | None = None

    @staticmethod
    def named(location: str) -> "ScoreFile":
        """Return the format that a name such as `scores.csv.gz` asks for. An unknown ending means Parquet."""
        inner, last = ["", "", *last_part(location).lower().split(".")[1:]][-2:]
        if last in _FORMATS:
            return ScoreFile(_FORMATS[last])
        if last in _COMPRESSIONS and inner in _FORMATS:
            return ScoreFile(_FORMATS[inner], _COMPRESSIONS[last])
        if last in _OTHER_FORMATS or (last in _COMPRESSIONS and inner != "parquet"):
            raise InputError(
                f"{location} names a format that scores are not written in. End it in .parquet, .csv, .tsv or .jsonl. "
                "The last three may be followed by .gz, .bz2 or .zst."
            )
        return ScoreFile()

    def write(self, path: Path, tables: Iterator[pa.Table], ids: Collection[str]) -> int:
        """Write one or more tables to a file, and return the number of rows. `ids` names the columns of ids."""
        if self.format == "parquet":
            return write_stream(path, tables, _GROUP_BYTES, compression="zstd")
        rows, is_ascii, body = 0, True, path.with_name(f"{path.name}.lines")
        with body.open("wb") as file:
            for count, lines in self._lines(tables, ids):
                file.write(lines)
                rows, is_ascii = rows + count, is_ascii and lines.isascii()
        # Excel takes a file for UTF-8 only by this mark. It trips some other readers, so plain ASCII goes without.
        mark = b"" if is_ascii or self.format == "jsonl" else codecs.BOM_UTF8
        if not mark and not self.compression:
            body.rename(path)
            return rows
        with body.open("rb") as file, pa.output_stream(str(path), compression=self.compression) as stream:
            stream.write(mark)
            shutil.copyfileobj(file, stream)
        return rows

    def _lines(self, tables: Iterator[pa.Table], ids: Collection[str]) -> Iterator[tuple[int, bytes]]:
        """Yield pieces of the file, each with its number of rows."""
        if self.format == "jsonl":
            yield from ((len(table), json_lines(table)) for table in tables)
            return
        first, delimiter = next(tables), "," if self.format == "csv" else "\t"
        yield 0, header_line(first.column_names, delimiter)
        for table in itertools.chain([first], tables):
            yield len(table), delimited_lines(table, delimiter, ids)
