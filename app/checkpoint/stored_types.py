"""Checks plain JSON values against the annotated types that they were stored from."""

import dataclasses
import functools
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints

_SCALARS = {int: (int,), float: (int, float), str: (str,), bool: (bool,), NoneType: (NoneType,)}


class MalformedError(ValueError):
    """A stored value cannot be right. The error's text is the value's dotted key."""


def require(condition: object, key: str) -> None:
    """Raise MalformedError for `key` unless the condition holds."""
    if not condition:
        raise MalformedError(key)


def check_type(kind: Any, value: Any, key: str) -> None:
    """Raise MalformedError unless the value is of this type. A dataclass is a mapping, which may omit defaults."""
    if kind in _SCALARS:
        require(type(value) in _SCALARS[kind], key)
    elif hasattr(kind, "__supertype__"):
        check_type(kind.__supertype__, value, key)
    elif dataclasses.is_dataclass(kind):
        _check_fields(kind, value, key)
    elif kind is not Any:
        _check_generic(get_origin(kind), get_args(kind), value, key)


def _check_generic(origin: Any, arguments: tuple[Any, ...], value: Any, key: str) -> None:
    if origin in (Union, UnionType):
        require(any(_has_type(member, value) for member in arguments), key)
    elif origin is Literal:
        require(value in arguments, key)
    elif origin is dict:
        require(isinstance(value, dict), key)
        for name, item in value.items():
            check_type(arguments[1], item, f"{key}.{name}")
    else:
        require(isinstance(value, list), key)
        kinds = arguments if origin is tuple and ... not in arguments else arguments[:1] * len(value)
        require(len(kinds) == len(value), key)
        for kind, item in zip(kinds, value, strict=True):
            check_type(kind, item, key)


def _has_type(kind: Any, value: Any) -> bool:
    try:
        check_type(kind, value, "")
    except MalformedError:
        return False
    return True


def _check_fields(kind: Any, value: Any, key: str) -> None:
    require(isinstance(value, dict), key)
    kinds, required = _fields_of(kind)
    for name in required:
        require(name in value, f"{key}.{name}")
    for name, item in value.items():
        require(name in kinds, f"{key}.{name}")
        check_type(kinds[name], item, f"{key}.{name}")


@functools.cache
def _fields_of(kind: Any) -> tuple[dict[str, Any], list[str]]:
    """Return the type of each of a dataclass's fields, and the names of the fields that have no default."""
    fields, hints = dataclasses.fields(kind), get_type_hints(kind)
    required = [field.name for field in fields if field.default is field.default_factory is dataclasses.MISSING]
    return {field.name: hints[field.name] for field in fields}, required
