"""Chooses each table's place, so that shards have even lookups, work and bytes, with little traffic."""

import numpy as np

from ..config import Config
from ..embedding.optimizers import row_layout
from ..sharding.plan import ShardingPlan, TablePlacement, Topology
from .exchanges import bytes_per_sample, with_exchanges
from .profile import Profile

# Work is counted in numbers looked up. Each of a row's numbers costs about this many to:
_ROW_COST = 6  # find in the cache and update, once a step;
_BAG_COST = 4  # pool, send, and take back as a gradient, on each shard that a bag spans.
_BYTES_WEIGHT = 0.25
MOST_COPIED_BYTES = 2**20
_SPLIT_ABOVE = (np.inf, 1, 0.5, 0.25, 0.1)  # Shares of one shard's fair load.


class Costs:
    """Estimates the load that a table's placement puts on each rank.

    A load is [ranks, 3]: lookups, work and bytes, each as a fraction of the total of all tables, unsplit.
    """

    def __init__(self, config: Config, topology: Topology, profile: Profile) -> None:
        tables, self._ranks = list(config.tables.values()), len(topology.hosts)
        dims, bags = np.array([[table.dim, len(table.features)] for table in tables]).T
        widths = [row_layout(config.sparse.embedding_of(t), t.dim, t.frozen).whole.itemsize for t in tables]
        self.bytes = np.maximum(profile.rows_by_rate(profile.samples).sum(axis=1), profile.pretrained) * widths
        self._lookups, self._bags = profile.lookups * dims[:, None], _BAG_COST * bags * dims
        self._rows = _ROW_COST * dims * profile.step_rows / config.train.batch_size
        lookups = self._lookups.sum()
        self._totals = np.array([lookups, lookups + self._rows.sum() + self._bags.sum(), self.bytes.sum()]) + 1e-9
        # Every copy updates every row, so copies pay where a step has few rows for its bags.
        self.worth_copying = (self._rows * len(topology.trainers) < self._bags) & (self.bytes <= MOST_COPIED_BYTES)
        self.worth_copying &= [table.admit_after == 1 for table in tables]

    def load(self, table: int, place: TablePlacement) -> np.ndarray:
        """Return the load of one table, if it is placed at `place`."""
        load, ranks, count = np.zeros((self._ranks, 3)), list(place.ranks), len(place.ranks)
        if place.replicated:
            load[ranks] = [0, self._rows[table] + self._bags[table] / count, self.bytes[table]]
            load[ranks, :2] += self._lookups[table].sum() / count
        else:
            load[ranks] = [0, self._rows[table] / count + self._bags[table], self.bytes[table] / count]
            load[:, :2] += np.bincount(place.owners(0), self._lookups[table], self._ranks)[:, None]
        return load / self._totals

    def loads(self, places: list[TablePlacement]) -> np.ndarray:
        """Return the summed load of all tables, given a placement for each."""
        return np.sum([self.load(table, place) for table, place in enumerate(places)], axis=0)


def make_plan(config: Config, topology: Topology, profile: Profile) -> ShardingPlan:
    """Choose a sharding type and ranks for every table, and then its exchange.

    It splits more and more of the `auto` tables, and keeps the plan whose busiest shard has least to do. The same
    arguments give the same plan, so every rank may work it out for itself.
    """
    costs, weights, shards = Costs(config, topology, profile), np.array([1, 1, _BYTES_WEIGHT]), topology.shards
    asked = [table.sharding for table in config.tables.values()]
    whole = [costs.load(table, TablePlacement("table_wise", (0,)))[0] for table in range(len(asked))]
    sizes = np.max(whole, axis=1) * len(shards)
    hosts = topology.shards_by_host

    def choices(table: int, split_above: float) -> list[TablePlacement]:
        sharding, groups = asked[table], hosts
        if sharding == "auto":
            groups = [group for group in hosts if 1 < len(group) < len(shards) and sizes[table] <= len(group)]
            # Shard actors exist to keep rows off the workers.
            if costs.worth_copying[table] and len(shards) > 1 and not topology.shard_actors:
                sharding = "replicated"
            elif sizes[table] <= split_above or len(shards) == 1:
                sharding = "table_wise"
            else:
                sharding = "table_row_wise" if groups else "row_wise"
        options: dict[str, list[tuple[int, ...]]] = {
            "table_wise": [(rank,) for rank in shards],
            "table_row_wise": groups,
            "row_wise": [tuple(shards)],
            "replicated": [tuple(topology.trainers)],
        }
        return [TablePlacement(sharding, ranks) for ranks in options[sharding]]

    def arrange(split_above: float) -> list[TablePlacement]:
        """Place each table where it meets the least load: those on most ranks first, then the largest."""
        options = [choices(table, split_above) for table in range(len(asked))]
        places, load = [option[0] for option in options], np.zeros((len(topology.hosts), 3))
        for table in sorted(range(len(asked)), key=lambda table: (-len(places[table].ranks), -sizes[table])):
            crowding = load @ (whole[table] * weights)
            places[table] = min(options[table], key=lambda place: crowding[list(place.ranks)].mean())
            load += costs.load(table, places[table])
        return places

    thresholds = {int((sizes > above).sum()): above for above in _SPLIT_ABOVE}
    plans = map(arrange, thresholds.values())
    places = min(plans, key=lambda places: costs.loads(places).max(axis=0) @ weights)
    plan = ShardingPlan(config.sparse, topology, places)
    traffic = bytes_per_sample(plan, profile, config.train.batch_size)
    return with_exchanges(plan, [round(table["rows"]) < round(table["pooled"]) for table in traffic])
