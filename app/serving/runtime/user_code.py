"""Imports the user's modules that an export carries, apart from any others of the same names in the process."""

import builtins
import importlib
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.machinery import ModuleSpec, SourceFileLoader
from importlib.util import spec_from_file_location
from pathlib import Path
from types import CodeType, ModuleType, SimpleNamespace
from typing import Any

RUNTIME_PREFIX, ENTRY = "embank_runtime_", "embank_scorer"
_SWAPPING = threading.RLock()


class UserCode:
    """The modules in one export's `code` folder.

    They are in `sys.modules` only within `importable()`. An import that they make later, as in a model's `forward`,
    enters it again, so it finds their own neighbours too.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        names = {path.relative_to(folder).parts[0].removesuffix(".py") for path in folder.rglob("*.py")}
        self._names = {name for name in names if name != ENTRY and not name.startswith(RUNTIME_PREFIX)}
        self._modules: dict[str, ModuleType] = {}

    @contextmanager
    def importable(self) -> Iterator[None]:
        """Put these modules in the place of the process's own of the same names, until the block ends."""
        with _SWAPPING:
            if self in sys.meta_path:
                yield
                return
            others = self._swap(self._modules)
            sys.meta_path.insert(0, self)
            try:
                yield
            finally:
                sys.meta_path.remove(self)
                self._modules = self._swap(others)

    def _swap(self, modules: dict[str, ModuleType]) -> dict[str, ModuleType]:
        taken = {name: sys.modules.pop(name) for name in list(sys.modules) if self._owns(name)}
        sys.modules.update(modules)
        return taken

    def _owns(self, name: str) -> bool:
        return name.partition(".")[0] in self._names

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        """Return the spec of one of these modules, or None for any other. Python calls it through `sys.meta_path`."""
        if not self._owns(name):
            return None
        base = self._folder.joinpath(*name.split("."))
        for file in (base / "__init__.py", base.with_suffix(".py")):
            if file.is_file():
                return spec_from_file_location(name, file, loader=_Loader(name, str(file), self._import))
        if not base.is_dir():
            return None
        namespace = ModuleSpec(name, None)
        namespace.submodule_search_locations = [str(base)]
        return namespace

    def _import(self, name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0) -> Any:
        """Import as `__import__` does, for an import statement inside these modules."""
        if level or self._owns(name):
            with self.importable():
                return builtins.__import__(name, globals, locals, fromlist, level)
        module = builtins.__import__(name, globals, locals, fromlist)
        if module is importlib:
            return SimpleNamespace(**vars(importlib) | {"import_module": self._import_module})
        return module

    def _import_module(self, name: str, package: str | None = None) -> ModuleType:
        with self.importable():
            return importlib.import_module(name, package)


class _Loader(SourceFileLoader):
    """Runs a module with an `__import__` of its own."""

    def __init__(self, name: str, path: str, importer: Any) -> None:
        super().__init__(name, path)
        self._importer = importer

    def get_code(self, fullname: str) -> CodeType:
        # Never from `__pycache__`, which no checksum covers.
        return self.source_to_code(self.get_data(self.path), self.path)

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__builtins__"] = vars(builtins) | {"__import__": self._importer}
        super().exec_module(module)
