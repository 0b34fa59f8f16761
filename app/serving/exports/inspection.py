"""`embank inspect` of an export: what it holds, and whether it is whole."""

import functools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from rich.console import Console

from ...checkpoint.folder import Folder
from ...checkpoint.inspection import sizes_table
from ...errors import InputError
from ...text.sizes import format_size
from ..staging import fetched
from .description import Description, damaged
from .table_files import check_file
from .whole_files import read_whole, whole_files


def inspect_export(location: str, description: Description, verify: bool, scratch: Path) -> dict[str, Any]:
    """Return a report on an export, after checking that every file is there and that table files have their sizes.

    With `verify`, every checksum is read too.
    """
    folder, tables = Folder(location), description.tables
    expected = {table.path(number): size for table in tables for number, size in enumerate(table.file_bytes)}
    sizes = {name: folder.size(name) for name in [*whole_files(description), *expected]}
    wrong = {name for name, size in sizes.items() if size is None or size != expected.get(name, size)}
    if verify:
        with fetched(location, scratch) as local:
            for name, check in _checks(local, description):
                try:
                    check()
                except InputError:
                    wrong.add(name)
    return {
        "export": {key: getattr(description, key) for key in ("version", "model", "step", "base", "dtype")},
        "tables": {x.name: {"dim": x.dim, "rows": x.rows, "bytes": sum(x.file_bytes)} for x in tables},
        "bytes": sum(filter(None, sizes.values())),
        "verified": verify and not wrong,
        "problems": [str(damaged(folder.show(name))) for name in sorted(wrong)],
    }


def _checks(folder: Path, description: Description) -> Iterator[tuple[str, Callable[[], object]]]:
    for name, sha256 in whole_files(description).items():
        yield name, functools.partial(read_whole, folder / name, sha256)
    for table in description.tables:
        for number in range(len(table.file_bytes)):
            yield table.path(number), functools.partial(check_file, folder, table, number, description.dtype)


def print_export(report: dict[str, Any]) -> None:
    """Print the report that `inspect_export` returned."""
    export = report["export"]
    what = f"A delta from step {export['base']['step']:,} to" if export["base"] else "An export of step"
    title = f"{what} {export['step']:,}, as {export['dtype']}, in format version {export['version']}."
    verdict = " Every checksum matches." if report["verified"] else ""
    if verdict and export["version"] == 1:
        verdict += " Version 1 has none for export.json and the code."
    total = f"{format_size(report['bytes'])} in all.{verdict}"
    Console(highlight=False, soft_wrap=True).print(title, "", sizes_table(report["tables"]), "", total, sep="\n")
