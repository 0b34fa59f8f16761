"""Tags that say which code and which data a run came from."""

import getpass
import hashlib
import json
import subprocess
from collections.abc import Sequence
from contextlib import suppress
from importlib import metadata
from pathlib import Path

from ..text.uris import without_credentials

_PACKAGE = Path(__file__).parents[1]


def code_tags() -> dict[str, str]:
    """Return tags for Embank's version, the user, and the working directory's commit.

    Embank's own source is hashed too, since a job's copy of it has neither a version nor a commit.
    """
    digest = hashlib.sha256()
    for file in sorted(_PACKAGE.rglob("*.py")):
        digest.update(file.read_bytes())
    tags = {"embank.source_sha256": digest.hexdigest()[:16], **_installed()}
    tags |= {"mlflow.source.name": "embank train", "mlflow.source.type": "LOCAL"}
    with suppress(KeyError, OSError):  # A container's user may have no name.
        tags["mlflow.user"] = getpass.getuser()
    if commit := _git("rev-parse", "HEAD"):
        tags["mlflow.source.git.commit"] = commit
        tags["mlflow.source.git.dirty"] = str(bool(_git("status", "--porcelain", "--untracked-files=no"))).lower()
    return tags


def data_tags(locations: Sequence[str], fingerprints: Sequence[str], samples: int) -> dict[str, str]:
    """Return tags for the training data: where it lies, its size, and a hash of its files' fingerprints."""
    return {
        "embank.data": ", ".join(map(without_credentials, locations)),
        "embank.data.files": str(len(fingerprints)),
        "embank.data.samples": str(samples),
        "embank.data.sha256": hashlib.sha256(" ".join(fingerprints).encode()).hexdigest()[:16],
    }


def _installed() -> dict[str, str]:
    try:
        distribution = metadata.distribution("embank")
    except metadata.PackageNotFoundError:
        return {}
    origin = json.loads(distribution.read_text("direct_url.json") or "{}")
    commit = origin.get("vcs_info", {}).get("commit_id")
    return {"embank.version": distribution.version} | ({"embank.commit": commit} if commit else {})


def _git(*arguments: str) -> str:
    """Return the output of a git command in the working directory, or "" if that is no repository."""
    try:
        done = subprocess.run(["git", *arguments], capture_output=True, text=True, timeout=10, check=True)
    except (OSError, subprocess.SubprocessError):
        return ""
    return done.stdout.strip()
