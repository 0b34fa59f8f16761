"""Matches a glob one name at a time, so that a walk enters only the folders that can hold a match."""

import fnmatch
import functools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from ...filesystems.local import SCRATCH_PREFIX


def is_hidden(name: str) -> bool:
    """Return whether a file or folder is a writer's bookkeeping. As in Spark, the partition `_day=1` is not."""
    return name.startswith((".", SCRATCH_PREFIX)) or (name.startswith("_") and "=" not in name) or name.endswith(".crc")


@dataclass(frozen=True)
class Glob:
    """What is left to match of a glob, part of the way down a path.

    A glob that matches a folder also matches everything inside it.
    """

    rests: frozenset[tuple[str, ...]]
    """The alternatives that are left, since `**` may take any number of folders. With none, nothing can match."""
    hidden: bool
    """Whether wildcards match hidden names."""

    @staticmethod
    def of(patterns: Sequence[str], hidden: bool) -> "Glob":
        """Make a glob from its parts between slashes."""
        inside = ["*"] if patterns and patterns[-1] == "**" else []  # `a*/**` does not name the file `ab`.
        return Glob(_with_skips([(*patterns, *inside, "**")]), hidden)

    @property
    def matched(self) -> bool:
        return () in self.rests

    def after(self, name: str) -> "Glob":
        """Return what is left to match below the file or folder of this name."""
        fitting = (rest for rest in self.rests if rest and self._fits(name, rest[0]))
        return replace(self, rests=_with_skips(rest if rest[0] == "**" else rest[1:] for rest in fitting))

    def matches(self, names: Sequence[str]) -> bool:
        """Return whether the glob matches the path that these names make up."""
        return functools.reduce(Glob.after, names, self).matched

    def _fits(self, name: str, pattern: str) -> bool:
        spelled = pattern.startswith((".", "_")) and not name.endswith(".crc")
        return (self.hidden or spelled or not is_hidden(name)) and fnmatch.fnmatchcase(name, pattern)


def _with_skips(rests: Iterable[tuple[str, ...]]) -> frozenset[tuple[str, ...]]:
    """Return the alternatives, and what is left of each if a leading `**` takes no folder."""
    found = set()
    for rest in rests:
        found.add(rest)
        while rest[:1] == ("**",):
            found.add(rest := rest[1:])
    return frozenset(found)
