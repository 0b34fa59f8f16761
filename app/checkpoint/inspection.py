"""`embank inspect`: what a run's folder holds, and whether it is whole."""

from typing import Any

from rich.console import Console
from rich.text import Text

from app.checkpoint.archive import Archive
from app.checkpoint.folder import Folder
from app.checkpoint.manifest import DamageError, Manifest, RowFile, WholeFile
from app.checkpoint.rowfile import read_rows
from app.embedding.optimizers import moments
from app.errors import InputError
from app.sizes import format_size
from app.storage.layout import RowLayout
from app.text_tables import make_table


def inspect_run(location: str, verify: bool) -> dict[str, Any]:
    """Checks that every file is there and has its size. `verify` reads every checksum too."""
    archive = Archive(Folder(location))
    if not (names := archive.manifest_names()):
        raise InputError(f"{location} holds no checkpoint. Give the run.dir of a run that has saved one.")
    manifests, damage = [], []
    for name in names:
        try:
            manifests.append(archive.manifest(name))
        except DamageError as error:
            damage.append(error)
    files = {file.name: file for manifest in manifests for file in manifest.files}
    for file in files.values():
        try:
            _check_size(archive.folder, file)
            if verify:
                _check_content(archive, file)
        except DamageError as error:
            damage.append(error)
    return {
        "checkpoints": [_describe(archive, manifest) for manifest in manifests],
        "tables": _tables(manifests[-1]) if manifests else {},
        "bytes": sum(file.bytes for file in files.values()),
        "verified": verify and not damage,
        "problems": list(map(archive.explain, damage)),
    }


def _check_size(folder: Folder, file: RowFile | WholeFile) -> None:
    size = folder.size(file.name)
    if size != file.bytes:
        raise DamageError(file.name, "it is missing" if size is None else f"it has {size} bytes, not {file.bytes}")


def _check_content(archive: Archive, file: RowFile | WholeFile) -> None:
    """Reading a file checks it."""
    if isinstance(file, WholeFile):
        archive.read_whole(file)
    else:
        for _ in read_rows(archive.folder, file):
            pass


def _describe(archive: Archive, manifest: Manifest) -> dict[str, Any]:
    return {
        "step": manifest.step,
        "samples": manifest.history.samples,
        "time": manifest.time,
        "bytes": manifest.total_bytes,
        "new_bytes": manifest.new_bytes,
        "manifest": archive.folder.show(manifest.name),
    }


def _tables(manifest: Manifest) -> dict[str, dict[str, int]]:
    tables, settings = {}, manifest.settings
    for name, counts in manifest.history.tables.items():
        dim, frozen, optimizer, dtype = (
            settings[f"tables.{name}.{k}"] for k in ("dim", "frozen", "optimizer", "dtype")
        )
        record = RowLayout(dim, 0 if frozen else sum(moments(optimizer, dim)), dtype=dtype).whole
        tables[name] = {"dim": dim, "rows": counts["rows"], "bytes": counts["rows"] * record.itemsize}
    return tables


def print_report(report: dict[str, Any]) -> None:
    console = Console(highlight=False)
    checkpoints = make_table(["saved"], ["step", "samples", "size", "new in it"])
    for item in report["checkpoints"]:
        sizes = format_size(item["bytes"]), format_size(item["new_bytes"])
        checkpoints.add_row(item["time"], f"{item['step']:,}", f"{item['samples']:,}", *sizes)
    tables = make_table(["table"], ["dim", "rows", "size"])
    for name, item in report["tables"].items():
        tables.add_row(Text(name), str(item["dim"]), f"{item['rows']:,}", format_size(item["bytes"]))
    verdict = " Every checksum matches." if report["verified"] else ""
    console.print(checkpoints, "", tables, "", f"{format_size(report['bytes'])} in all.{verdict}", sep="\n")
