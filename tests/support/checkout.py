"""Copies of the project, to build and install from."""

import shutil

from tests.support.servers import ROOT


def copy_checkout(folder):
    """Copy what a build needs into the folder, and return it."""
    for name in ("app", "configs", "packaging"):
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "embank.py"):
        shutil.copy(ROOT / name, folder)
    return folder
