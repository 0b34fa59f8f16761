"""Prints the report of `embank plan`."""

from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

from ..text.sizes import format_size
from ..text.tables import make_table, percent, rank_span


def print_plan(report: dict[str, Any]) -> None:
    """Print the result of `plan_run` as tables and a few lines of advice."""
    sizes = make_table(["table", "placement"], ["row", "rows", "disk", "SSD", "cache", "hit rate"])
    rates = make_table(["hit rate by cache size"], [format_size(point["cache_size"]) for point in report["hit_rates"]])
    for name, table in report["tables"].items():
        place = f"{table['sharding']} {rank_span(table['ranks'])}"
        row = f"{table['row_bytes']}B" + (f"+{table['resident_bytes']}B" if table["resident_bytes"] else "")
        amounts = (format_size(table[key]) for key in ("disk_bytes", "ssd_bytes", "cache_bytes"))
        sizes.add_row(Text(name), place, row, f"{table['rows']:,}", *amounts, percent(table["hit_rate"]))
    for name, part in [*report["tables"].items(), ("(all)", report)]:
        rates.add_row(Text(name), *(percent(point["hit_rate"]) for point in part["hit_rates"]))
    shards = report["shards"]
    busiest = max(shard["work"] for shard in shards) * len(shards)
    lines = [
        f"{report['steps']:,} steps, predicted from a replay of {report['replayed_steps']:,}.",
        f"{len(shards)} shard(s), each with a cache of {format_size(report['cache_size'])}. "
        f"The busiest does {busiest:.2f} times the mean work.",
        f"A checkpoint takes {format_size(report['disk_bytes'])} in run.dir, and the shards up to "
        f"{format_size(report['ssd_bytes'])} in storage.dir.",
        "",
        *report["advice"],
    ]
    console = Console(highlight=False, markup=False, emoji=False)
    console.width = console.width if console.is_terminal else 200
    console.print(sizes, "", rates, "", sep="\n")
    if any(table["exchange_bytes"]["pooled"] for table in report["tables"].values()):
        console.print(_exchanges(report["tables"]), "", sep="\n")
    console.print(*lines, sep="\n", soft_wrap=True)


def _exchanges(tables: dict[str, Any]) -> Table:
    """Return the bytes a sample that each table's two exchanges would take, and the one that it has."""
    shown = make_table(["bytes a sample between ranks", "exchange"], ["pooled", "rows"])
    for name, table in tables.items():
        exchange = "replicated" if table["sharding"] == "replicated" else table["exchange"]
        shown.add_row(Text(name), exchange, *(f"{table['exchange_bytes'][kind]:,}" for kind in ("pooled", "rows")))
    return shown
