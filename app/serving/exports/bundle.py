"""Gives an export the code that scores with it, under a name that no service has taken."""

import hashlib
import importlib
import importlib.util
import re
import shutil
import sys
import sysconfig
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path

from ...config import Config
from ...errors import InputError
from ...models.build import build_model
from ...tracking.mlflow_model import write_mlmodel
from ..runtime.scorer import score_columns
from ..runtime.user_code import ENTRY, RUNTIME_PREFIX
from .description import CODE
from .signature import input_columns
from .whole_files import write_class

_PACKAGE = Path(__file__).parents[2]
_IMPORT = re.compile(r"^\s*from (\.[\w.]*) import ", re.MULTILINE)
_ENTRY = '"""`Scorer(export_folder).predict(arrow_table)`."""\n\nfrom {}.serving.runtime.scorer import Scorer\n'
_NEEDS = ("mlflow", "numba", "numpy", "pandas", "pyarrow", "pyyaml", "safetensors", "torch")


def write_user_code(folder: Path, config: Config) -> None:
    """Copy the user's model into an export: its module, and whatever that has imported from beside it.

    Installed packages are left out. A class that the run stores is written in place of a module.
    """
    build_model(config)
    module_name, is_users, _ = config.model.name.partition(":")
    if config.model_class or not is_users:
        write_class(folder, config.model_class)
        return
    if module_name == "__main__":
        raise InputError(
            f"The run has not stored the class {config.model.name}, so it cannot be exported. "
            "Train with a class that can be pickled, or with one from a module in the working directory."
        )
    source = Path(importlib.import_module(module_name).__file__ or "").resolve()
    root = source.parents[module_name.count(".") + (source.name == "__init__.py")]
    installed = [Path(path).resolve() for key, path in sysconfig.get_paths().items() if "lib" in key]
    for name, module in list(sys.modules.items()):
        if not isinstance(file := getattr(module, "__dict__", {}).get("__file__"), str):
            continue
        path, expected = Path(file).resolve(), root.joinpath(*name.split("."))
        own = path in (expected.with_suffix(".py"), expected / "__init__.py") and path.is_file()
        if own and not any(map(path.is_relative_to, [*installed, _PACKAGE.resolve()])):
            _write(folder / CODE / path.relative_to(root), path.read_bytes())


def renew_runtime(folder: Path, config: Config) -> None:
    """Replace the scoring code of a copied export with today's. Requirements that the user has added stay."""
    for package in folder.glob(f"{CODE}/{RUNTIME_PREFIX}*"):
        shutil.rmtree(package)
    listed = folder / "requirements.txt"
    lines = listed.read_text(errors="replace").splitlines() if listed.exists() else []
    write_runtime(folder, config, [line for line in lines if line and re.split(r"[^\w.-]", line)[0] not in _NEEDS])


def write_runtime(folder: Path, config: Config, other_requirements: Sequence[str] = ()) -> None:
    """Write the scoring code into an export, with the files that make it an MLflow model."""
    sources = _sources("app.serving.runtime.pyfunc")
    package = RUNTIME_PREFIX + hashlib.sha256(repr(sorted(sources.items())).encode()).hexdigest()[:8]
    for name, text in sources.items():
        _write(folder / CODE / package / name, text.encode())
    _write(folder / CODE / f"{ENTRY}.py", _ENTRY.format(package).encode())
    outputs = [name for name, _ in score_columns(config.data.labels)]
    requirements = [f"{name}=={metadata.version(name).partition('+')[0]}" for name in _NEEDS]
    requirements += other_requirements
    write_mlmodel(folder, f"{package}.serving.runtime.pyfunc", CODE, input_columns(config), outputs, requirements)


def _sources(module: str) -> dict[str, str]:
    """Return the text of a module, of those that it imports, and of their packages, by path in the package."""
    sources, pending = {"__init__.py": ""}, [module]  # Embank's own would bring all of training along.
    while pending:
        module = pending.pop()
        path, parent = _PACKAGE.joinpath(*module.split(".")[1:]), module.rpartition(".")[0]
        path, package = (path / "__init__.py", module) if path.is_dir() else (path.with_suffix(".py"), parent)
        if (name := str(path.relative_to(_PACKAGE))) not in sources:
            sources[name] = path.read_text(encoding="utf-8")
            pending += [parent, *(importlib.util.resolve_name(x, package) for x in _IMPORT.findall(sources[name]))]
    return sources


def _write(path: Path, content: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)
