"""`embank plan`: the placement, memory, disk and hit rates to expect."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from app.config import Config
from app.data.dataset import open_dataset
from app.data.discovery import list_files
from app.errors import InputError
from app.planning.fit import cache_sizes, find_shortfalls, like_this_machine
from app.planning.forecast import Forecast, popular_share
from app.planning.placement import Costs, make_plan
from app.planning.profile import SAMPLE_IDS, take_profile
from app.planning.replay import Replay
from app.sizes import format_size, parse_size

VERSION = 1
_CURVE = (0.01, 0.03, 0.1, 0.3, 1.05)  # Shares of the fullest shard's rows.
_CLOSER_LOOK = 8
_NEARLY_BEST = 0.02


def plan_run(config: Config, hosts: int = 1) -> dict[str, Any]:
    """For the most workers, spread evenly over hosts that each have this machine's free memory and disk."""
    workers, actors = config.cluster.max_workers, config.cluster.shard_actors
    if not 1 <= hosts <= (actors or workers):
        raise InputError(f"--hosts is {hosts}. It must be from 1 to the number of shards, {actors or workers}.")
    device = torch.device("cuda" if config.cluster.device != "cpu" and torch.cuda.is_available() else "cpu")
    topology, machines = like_this_machine(config, hosts, device)
    names = topology.hosts
    dataset = open_dataset(config, list_files("data.train", config.data.train), config.fitted)
    config, groups, pretrained = dataset.config, dataset.train, dataset.pretrained
    profile = take_profile(config, groups, pretrained)
    plan = make_plan(config, topology, profile)  # From the sample that `embank train` takes.
    if profile.sampled < profile.samples:
        profile = take_profile(config, groups, pretrained, _CLOSER_LOOK * SAMPLE_IDS)
    forecast, ranks = Forecast(plan, profile), range(plan.ranks)

    replay = Replay(forecast, groups, len(_CURVE) + 1)
    sizes, rows = cache_sizes(forecast, machines), forecast.rows(replay.used)
    traffic = [replay.traffic(rank, sizes[rank].device) for rank in ranks]
    below = [replay.traffic(rank, sum(sizes[rank])) if sizes[rank].host else traffic[rank] for rank in ranks]
    ssd = np.array([forecast.ssd_bytes(rank, below[rank]) for rank in ranks])
    held = np.array([plan.shares(rank) * replay.used * forecast.row_bytes for rank in ranks])
    cached = np.array([_cached_bytes(forecast, rank, sizes[rank].device) for rank in ranks])
    copies = np.array([plan.shares(rank) for rank in ranks]).sum(axis=0)

    def hit_rates(misses: Sequence[np.ndarray]) -> list[float | None]:
        """Each table's, then that of all."""
        each = np.minimum(np.sum(misses, axis=0) / copies, replay.uses)
        pairs = zip([*each, each.sum()], [*replay.uses, replay.uses.sum()], strict=True)
        return [float(1 - missed / uses) if uses else None for missed, uses in pairs]

    least = 1.25 * max(map(forecast.step_bytes, ranks))
    tried = sorted({parse_size(format_size(max(share * held.sum(axis=1).max(), least, 1))) or 1 for share in _CURVE})
    curve = {size: hit_rates([replay.traffic(rank, size).misses for rank in ranks]) for size in tried}
    expected, loads = hit_rates([part.misses for part in traffic]), Costs(config, topology, profile).loads(plan.places)

    def rates_of(table: int) -> dict[str, Any]:
        points = [{"cache_size": size, "hit_rate": rates[table]} for size, rates in curve.items()]
        return {"hit_rate": expected[table], "hit_rates": points}

    certain, likely = find_shortfalls(forecast, machines, saved_bytes=0)
    report = {
        "version": VERSION,
        "steps": forecast.steps,
        "replayed_steps": replay.steps,
        "cache_size": sizes[-1].device,
        "host_cache_size": sizes[-1].host,
        "disk_bytes": round(rows @ forecast.whole_bytes),
        "ssd_bytes": round(ssd.sum()),
        **rates_of(-1),
        "tables": {
            name: {
                "sharding": plan.places[i].sharding,
                "ranks": list(plan.places[i].ranks),
                "row_bytes": int(forecast.row_bytes[i]),
                "resident_bytes": int(forecast.whole_bytes[i] - forecast.record_bytes[i]),
                "rows": round(rows[i]),
                "disk_bytes": round(rows[i] * forecast.whole_bytes[i]),
                "ssd_bytes": round(ssd[:, i].sum()),
                "cache_bytes": round(cached[:, i].sum()),
                **rates_of(i),
            }
            for i, name in enumerate(config.tables)
        },
        "shards": [
            {
                "rank": rank,
                "host": names[rank],
                "work": float(loads[rank, 1] / loads[:, 1].sum()),
                "ssd_bytes": round(ssd[rank].sum()),
            }
            for rank in ranks
            if loads[rank].any() or rank in topology.shards
        ],
        "fits": not certain,
    }
    return report | {
        "advice": (certain or likely)[:1]
        or _advice(report, machines[-1].gpu_memory or machines[-1].memory // names.count(names[-1]))
    }


def _cached_bytes(forecast: Forecast, rank: int, size: int) -> np.ndarray:
    """A bank's slots go to its most popular rows."""
    reuse, cached = forecast.reuse(rank), np.zeros(len(forecast.layouts))
    for bank, capacity in zip(forecast.plan.banks_on(rank), forecast.capacities(rank, size), strict=True):
        rows = reuse.rows[own := np.unique(bank.tables)]
        cached[own] = rows @ popular_share(rows.sum(axis=0), capacity) * bank.layout.row_bytes
    return cached


def _advice(report: dict[str, Any], free: int) -> list[str]:
    now, points = report["hit_rate"], report["hit_rates"]
    if now is None:
        return ["The sample has no ids. Check each table's features."]
    if not (affordable := [point for point in points if point["cache_size"] <= free / 2]):
        return [f"It fits, with a hit rate of {now:.0%}. Memory leaves no room for a larger cache."]
    enough = next(point for point in affordable if point["hit_rate"] >= affordable[-1]["hit_rate"] - _NEARLY_BEST)
    setting = f"storage.cache_size={format_size(enough['cache_size'])}"
    if enough["hit_rate"] > now + _NEARLY_BEST:
        return [f"It fits. {setting} would raise the hit rate from {now:.0%} to {enough['hit_rate']:.0%}."]
    if enough["cache_size"] < report["cache_size"] / 2 and enough["hit_rate"] >= now - _NEARLY_BEST:
        return [f"It fits, with a hit rate of {now:.0%}. {setting} would do as well."]
    return [f"It fits, with a hit rate of {now:.0%}. A larger cache in this memory would add little."]
