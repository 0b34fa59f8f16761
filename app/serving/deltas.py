"""Applies a delta to the export that it follows."""

import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa

from app.errors import InputError
from app.serving.description import DESCRIPTION, Description, Table, files_of
from app.serving.table_files import Rows, read_file, write_file


def check_follows(base: Description, delta: Description, base_shown: str, shown: str) -> None:
    if not delta.base:
        raise InputError(f"{shown} is a whole export, not a delta. Make one with `embank export --since {base.step}`.")
    if delta.base != {"model": base.model, "step": base.step}:
        has = "another model's" if delta.base["step"] == base.step else f"of step {base.step}"
        raise InputError(
            f"{shown} applies to its own model's export of step {delta.base['step']}, and {base_shown} is {has}. "
            "Give that export, or export the whole model."
        )
    if base.dtype != delta.dtype:
        raise InputError(f"{base_shown} is {base.dtype} and {shown} is {delta.dtype}. Give both the same --dtype.")


def apply_deltas(exports: list[tuple[Path, Description]], folder: Path) -> Description:
    """The first is whole, and each of the others follows the one before it. All but the tables is the last one's."""
    newest, last = exports[-1]

    def not_copied(parent: str, names: list[str]) -> list[str]:
        return ["tables", DESCRIPTION] if Path(parent) == newest else ["__pycache__"]

    shutil.copytree(newest, folder, ignore=not_copied)
    merged = replace(last, base=None, tables=[_merge(exports, table, folder) for table in last.tables])
    (folder / DESCRIPTION).write_bytes(merged.encode())
    return merged


def _merge(exports: list[tuple[Path, Description]], table: Table, folder: Path) -> Table:
    versions, dtype = list[tuple[Path, Table]](), exports[-1][1].dtype  # Newest first.
    for source, description in reversed(exports):
        versions.append((source, next(version for version in description.tables if version.name == table.name)))
        if versions[-1][1].whole:
            break
    named, sizes = any(version.named for _, version in versions), []
    for part in range(2**table.bits):
        parts: list[Rows] = []
        for source, version in versions:
            bits = len(version.file_bytes).bit_length() - 1
            first = (part << bits) >> table.bits
            for number in range(first, max(first + 1, (part + 1 << bits) >> table.bits)):
                rows = read_file(source, version, number, dtype)
                rows = (
                    replace(rows, names=pa.nulls(len(rows.ids), pa.string())) if named and not version.named else rows
                )
                alive = (rows.steps > table.expired_through) & (files_of(rows.ids, table.bits) == part)
                parts = [Rows.newest([*parts, rows.take(np.flatnonzero(alive))])]
        sizes.append(write_file(folder / table.path(part), parts[0], table, dtype))
    return replace(table, named=named, whole=True, file_bytes=sizes)
