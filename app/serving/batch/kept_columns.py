"""Gives each column of `--keep` one type that holds the values of all files."""

from collections.abc import Iterator, Sequence
from contextlib import suppress

import pyarrow as pa

from ...data.columns import Column
from ...data.reading.files import GroupReader
from ...data.reading.groups import RowGroup
from ...errors import InputError


class KeptColumns:
    """Casts the kept columns of every file to one type each.

    Making one reads the first row of each file, so that types which do not go together are refused at once.
    """

    def __init__(self, columns: Sequence[Column], groups: Sequence[RowGroup]) -> None:
        self._found: dict[str, dict[pa.DataType, str]] = {column.name: {} for column in columns}
        for name, kind, path in _types_in(columns, groups):
            self._found[name].setdefault(kind, path)
        self._types = {name: self._widest(name) for name in self._found}

    def widened(self, name: str, values: pa.Array) -> pa.Array:
        """Return a piece of the column `name`, cast to that column's common type."""
        try:
            return values.cast(self._types[name])
        except pa.ArrowException as error:
            raise self._refusal(name, f" ({error})") from None

    def _widest(self, name: str) -> pa.DataType:
        kinds = [kind for kind in self._found[name] if kind != pa.null()] or [pa.null()]
        if len(kinds) == 1:
            return kinds[0]
        kinds = [kind.value_type if pa.types.is_dictionary(kind) else kind for kind in kinds]
        kinds = [pa.string() if kind == pa.string_view() else kind for kind in kinds]
        if {pa.string(), pa.large_string()} & set(kinds):  # 7 and "7" are one id.
            kinds = [pa.string() if pa.types.is_integer(kind) else kind for kind in kinds]
        with suppress(pa.ArrowException):
            widest = pa.unify_schemas([pa.schema({name: kind}) for kind in kinds], promote_options="permissive")[0].type
            # Arrow's casts fail where a value would change, except that from decimals to floats.
            if max(map(_decimals, kinds)) <= _decimals(widest):
                return widest
        raise self._refusal(name)

    def _refusal(self, name: str, cause: str = "") -> InputError:
        found = " and ".join(f"{kind} in {path}" for kind, path in self._found[name].items())
        return InputError(
            f"--keep: the column {name!r} is {found}, and no type holds all its values{cause}. "
            "Leave it out, or score those files apart."
        )


def _types_in(columns: Sequence[Column], groups: Sequence[RowGroup]) -> Iterator[tuple[str, pa.DataType, str]]:
    """Yield each column's name, its type in a file, and that file."""
    reader = GroupReader(columns)
    for path, group in {group.path: group for group in groups if columns}.items():
        records = next(reader.head(group, 1))
        for column in columns:
            if group.copy and column.field in group.copy.absent_fields and records[column].null_count:
                yield column.name, pa.null(), path
            # Text has no types, but ids that are kept for a join should come back as the integers that they are.
            elif group.copy and group.copy.integer_fields.get(column.field) is False:
                yield column.name, pa.int64(), path
            else:
                yield column.name, records[column].type, path


def _decimals(kind: pa.DataType) -> int:
    """Return how many of a type's leaves are decimals."""
    return pa.types.is_decimal(kind) + sum(_decimals(kind.field(i).type) for i in range(kind.num_fields))
