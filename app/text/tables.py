"""The look of the tables that commands print."""

from collections.abc import Sequence

from rich.table import Table


def make_table(words: Sequence[str], numbers: Sequence[str]) -> Table:
    """Return an empty table with left-aligned columns headed `words`, then right-aligned ones headed `numbers`."""
    table = Table(*words, box=None, pad_edge=False)
    for heading in numbers:
        table.add_column(heading, justify="right")
    return table


def percent(share: float | None) -> str:
    """Format a fraction as in "12.5%", and None as "-"."""
    return "-" if share is None else f"{share:.1%}"


def rank_span(ranks: Sequence[int]) -> str:
    """Format consecutive ranks as `2-5`, or a single rank as `2`."""
    return f"{ranks[0]}-{ranks[-1]}" if len(ranks) > 1 else str(ranks[0])
