"""Makes `app` a second name of this package, for programs that were written against earlier releases.

The package's own name is `embank`, and its modules import each other relatively. So a user's own `app` never clashes
with it: the alias exists only in a process that has imported our `app`.
"""

import importlib
import importlib.util
import sys
from importlib.machinery import ModuleSpec
from types import CodeType, ModuleType
from typing import Any


def alias_as_app() -> None:
    """Make `import app.config` give the very module that `import embank.config` gives."""
    sys.meta_path.insert(0, _Alias())
    sys.modules["app"] = sys.modules["embank"]


def _own_name(alias: str) -> str:
    return "embank" + alias.removeprefix("app")


class _Alias:
    """A finder and a loader, as `sys.meta_path` takes them."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if not name.startswith("app.") or sys.modules.get("app") is not sys.modules.get("embank"):
            return None
        own = importlib.util.find_spec(_own_name(name))
        return own and ModuleSpec(name, self, origin=own.origin)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = importlib.import_module(_own_name(module.__name__))

    def get_code(self, name: str) -> CodeType:
        """Return a module's code, for `python -m`."""
        own: Any = importlib.util.find_spec(_own_name(name))
        return own.loader.get_code(own.name)
