"""Places tables by their settings alone, for a user's own loop, whose data nobody has seen."""

from collections import Counter

from ..config import SparseConfig, TableConfig
from ..sharding.plan import ShardingPlan, TablePlacement, Topology
from .exchanges import with_exchanges
from .placement import MOST_COPIED_BYTES

_UNKNOWN_BYTES = 2**30  # What a table without `rows` counts as, when hosts or shards are chosen.


def plan_without_sample(config: SparseConfig, topology: Topology) -> ShardingPlan:
    """Return a plan that spreads the tables' bytes evenly.

    With `sharding: auto`, a tiny table is replicated, one that is at most a shard's fair share stays whole, and the
    rest are split by row. That includes every table without `rows`, since it may grow to any size.
    With `exchange: auto`, a split table exchanges rows, whose traffic does not grow with the ranks.
    """
    ranks, sizes = tuple(topology.shards), {name: _bytes_of(table) for name, table in config.tables.items()}
    fair_share = sum(filter(None, sizes.values())) / len(ranks)
    choices: dict[str, list[tuple[int, ...]]] = {
        "table_wise": [(rank,) for rank in ranks],
        "table_row_wise": topology.shards_by_host,
    }
    load, places = Counter[int](), {}
    for name in sorted(config.tables, key=lambda name: -(sizes[name] or float("inf"))):
        table, size = config.tables[name], sizes[name]
        sharding: str = table.sharding
        if sharding == "auto" and len(ranks) == 1:
            sharding = "table_wise"
        elif sharding == "auto" and size and size <= MOST_COPIED_BYTES and table.admit_after == 1:
            sharding = "replicated"
        elif sharding == "auto":
            sharding = "table_wise" if size and size <= fair_share else "row_wise"
        chosen = min(choices.get(sharding, [ranks]), key=lambda group: max(load[rank] for rank in group))
        load.update(dict.fromkeys(chosen, (size or _UNKNOWN_BYTES) // len(chosen) + 1))
        places[name] = TablePlacement(sharding, chosen)
    plan = ShardingPlan(config, topology, [places[name] for name in config.tables])
    return with_exchanges(plan, [len(place.ranks) > 1 for place in plan.places])


def _bytes_of(table: TableConfig) -> int | None:
    """Return about how much the table's weights take when it is full, or None if it has no limit."""
    buckets = len(table.buckets) + 1 if isinstance(table.buckets, list) else table.buckets
    rows = table.rows or buckets
    return rows and rows * table.dim * 4
