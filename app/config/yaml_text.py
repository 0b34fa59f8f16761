"""YAML as people mean it: `1e-3` is a number, `no` is a name, and a repeated key is an error."""

import re
from typing import Any

import yaml

from ..errors import InputError

MAX_VALUES = 200_000
_TAG = "tag:yaml.org,2002:"


class _Loader(yaml.SafeLoader):
    """A safe loader with YAML 1.2's core types. Keys are always strings, and may not repeat."""

    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        """Build a value, or raise a YAML error with its line if the value does not fit its tag.

        PyYAML takes a tag such as `!!bool` on trust, and fails in many ways on a value that does not fit it.
        """
        try:
            return super().construct_object(node, deep)
        except (LookupError, AttributeError, TypeError, ValueError):
            problem = f"the value does not fit its tag {node.tag.replace(_TAG, '!!')}; remove the tag"
            raise yaml.MarkedYAMLError(problem=problem, problem_mark=node.start_mark) from None

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        if not isinstance(node, yaml.MappingNode):
            raise TypeError("not a mapping")
        seen = set()
        for key, _ in node.value:
            if not isinstance(key, yaml.ScalarNode):
                raise yaml.MarkedYAMLError(problem="a key must be a name", problem_mark=key.start_mark)
            if key.value in seen:
                problem = f"the key {key.value!r} is repeated; keep one"
                raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
            seen.add(key.value)
        self.flatten_mapping(node)
        return {key.value: self.construct_object(value, deep=True) for key, value in node.value}


# A config is stored as JSON, which has none of these.
_Loader.yaml_constructors = dict(_Loader.yaml_constructors)
for _name in ("binary", "timestamp", "set", "omap", "pairs"):
    del _Loader.yaml_constructors[_TAG + _name]

# YAML 1.2's core types replace PyYAML's 1.1 ones, which also guess at dates, octal and base 60.
_Loader.yaml_implicit_resolvers = {}
for _name, _pattern in {
    "null": r"~|null|Null|NULL|",
    "bool": r"true|True|TRUE|false|False|FALSE",
    "int": r"[-+]?(0|[1-9][0-9_]{0,40})",
    "float": r"[-+]?([0-9]+\.[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?|[-+]?[0-9]+[eE][-+]?[0-9]+",
    "merge": r"<<",
}.items():
    _Loader.add_implicit_resolver(_TAG + _name, re.compile(f"(?:{_pattern})$"), None)


def parse_yaml(text: str | bytes, source: str) -> Any:
    """Parse one YAML document into plain values, or raise an InputError that calls the text `source`."""
    try:
        loader = _Loader(text)
        if (root := loader.get_single_node()) is None:
            return None
        _refuse_huge(root, source)
        return loader.construct_document(root)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise InputError(f"{source}{line} is not valid YAML: {error.problem}.") from None
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        reason = str(error).splitlines()[0]
        raise InputError(f"{source} is not valid YAML ({reason}). It must be UTF-8 text.") from None


def _refuse_huge(root: yaml.Node, source: str) -> None:
    """Raise InputError if the document has more than `MAX_VALUES` values.

    Aliases count as expanded, since a few lines of them can stand for billions of values.
    """
    pending, count = [root], 0
    while pending:
        node = pending.pop()
        if isinstance(node, yaml.CollectionNode):
            pending += [pair[1] for pair in node.value] if isinstance(node, yaml.MappingNode) else node.value
            count += len(node.value)
        if count > MAX_VALUES:
            raise InputError(f"{source} expands to more than {MAX_VALUES:,} values. Use fewer aliases.")
