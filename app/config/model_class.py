"""A model's class that no other process could import by name, such as one from a notebook's cell."""

import io
import json
import pickle
import platform
from dataclasses import dataclass, field
from typing import Any

from ..errors import InputError

MODEL_CLASS_FILE = "model_class.pickle"
_VERSION = 1
# The place of the tracking id among the arguments of each of cloudpickle's functions that make a class.
_TRACKING_ID_AT = {"_make_skeleton_class": 4, "_make_skeleton_enum": 5}


def _python_version() -> str:
    return ".".join(platform.python_version_tuple()[:2])


@dataclass(frozen=True)
class ModelClass:
    """The class that `model.name` stands for, with its code. A run and its exports store it."""

    name: str
    pickled: bytes | None = field(repr=False)
    """By cloudpickle. None if the class cannot be pickled, and so cannot leave this process."""
    original: type | None = None
    """The caller's own class, in the caller's process only."""

    def __reduce__(self) -> tuple[Any, ...]:
        return ModelClass, (self.name, self.pickled)

    def load(self) -> type:
        """Return the class. This runs the user's code."""
        return self.original or _Unpickler(io.BytesIO(self.pickled or b"")).load()

    def encode(self) -> bytes:
        """Return the file's content: a line of JSON, and then the pickle."""
        assert self.pickled is not None
        header = {"version": _VERSION, "name": self.name, "python": _python_version()}
        return json.dumps(header).encode() + b"\n" + self.pickled

    @staticmethod
    def decode(content: bytes, shown: str) -> "ModelClass":
        """Read what `encode` returned. `shown` names the file in errors."""
        line, _, pickled = content.partition(b"\n")
        try:
            version, name, python = map(json.loads(line).__getitem__, ("version", "name", "python"))
        except (ValueError, KeyError, TypeError, AttributeError):
            raise InputError(f"{shown} is damaged. Restore it from a copy.") from None
        if version != _VERSION:
            raise InputError(f"{shown} has format version {version}, and this Embank reads {_VERSION}. Upgrade it.")
        if python != _python_version():  # Another version's bytecode could crash the interpreter.
            raise InputError(
                f"{shown} holds the model {name} as code for Python {python}, and this is {_python_version()}. "
                f"Use Python {python}."
            )
        return ModelClass(name, pickled)


class _Unpickler(pickle.Unpickler):
    """Makes new classes. Left alone, cloudpickle would overwrite the methods of those that this process pickled."""

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        if module.startswith("cloudpickle") and (at := _TRACKING_ID_AT.get(name)):
            return lambda *arguments: found(*arguments[:at], None, *arguments[at + 1 :])
        return found
