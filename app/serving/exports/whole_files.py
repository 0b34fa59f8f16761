"""The checksums of an export's weights and code, which are the files that are read whole."""

import hashlib
from pathlib import Path

from .description import CODE, MODEL, Description, damaged


def code_checksums(folder: Path) -> dict[str, str]:
    """Return the SHA-256 of each module in an export, by its path there."""
    modules = sorted(folder.glob(f"{CODE}/**/*.py"))
    return {str(path.relative_to(folder)): hashlib.sha256(path.read_bytes()).hexdigest() for path in modules}


def whole_files(description: Description) -> dict[str, str]:
    return {MODEL: description.dense_sha256, **description.code_sha256}


def read_whole(path: Path, sha256: str) -> bytes:
    try:
        content = path.read_bytes()
    except OSError:
        raise damaged(path) from None
    if hashlib.sha256(content).hexdigest() != sha256:
        raise damaged(path)
    return content


def check_code(folder: Path, description: Description) -> None:
    for name, sha256 in description.code_sha256.items():
        read_whole(folder / name, sha256)
