"""Sizes each shard's cache, and tells before a run starts whether it fits its machines."""

import shutil
import tempfile
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch

from app.config import Config
from app.embedding.banks import CacheSize
from app.filesystems import nearest_existing
from app.memory import free_memory
from app.planning.forecast import Forecast
from app.sharding.plan import Topology
from app.sizes import format_size
from app.uris import is_uri

_INDEX_BYTES, _SLOT_BYTES, _STATE_INDEX_BYTES = 16, 45, 21
_STEP_MARGIN = 1.25


@dataclass(frozen=True)
class Machine:
    """What one rank finds free."""

    host: str
    memory: int
    gpu: str | None
    gpu_memory: int | None
    scratch: str
    disk: int
    disk_id: int

    @staticmethod
    def here(config: Config, host: str, is_shard: bool, device: torch.device) -> "Machine":
        scratch = config.scratch_dir if is_shard else tempfile.gettempdir()
        gpu, gpu_memory = None, None
        if device.type == "cuda":
            index = torch.cuda.current_device() if device.index is None else device.index
            gpu, gpu_memory = str(torch.cuda.get_device_properties(index).uuid), torch.cuda.mem_get_info(index)[0]
        return Machine(host, free_memory(), gpu, gpu_memory, scratch, *_disk_at(scratch))


def like_this_machine(config: Config, hosts: int, device: torch.device) -> tuple[Topology, list[Machine]]:
    """The most workers, and the shard actors, spread evenly over hosts that each have what this one has free."""
    counts = config.cluster.max_workers, config.cluster.shard_actors
    topology = Topology(tuple(f"host {i * hosts // count}" for count in counts for i in range(count)), counts[1])
    kinds = {is_shard: Machine.here(config, "", is_shard, device) for is_shard in (False, True)}
    machines = (replace(kinds[rank in topology.shards], host=host) for rank, host in enumerate(topology.hosts))
    return topology, [replace(each, gpu=each.gpu and f"GPU {rank}") for rank, each in enumerate(machines)]


def _disk_at(path: str) -> tuple[int, int]:
    nearest = nearest_existing(path)
    return shutil.disk_usage(nearest).free, nearest.stat().st_dev


def cache_sizes(forecast: Forecast, machines: Sequence[Machine]) -> list[CacheSize]:
    """Unless it is set, a cache takes a third of what is free, shared among the ranks on that GPU or host."""
    storage, sizes = forecast.plan.config.storage, []
    hosts, gpus = Counter(machine.host for machine in machines), Counter((each.host, each.gpu) for each in machines)
    for machine in machines:
        device = host = machine.memory // hosts[machine.host] // 3
        if machine.gpu_memory is None:
            host = 0
        else:
            device = machine.gpu_memory // gpus[machine.host, machine.gpu] // 3
        sizes.append(
            CacheSize(
                storage.cache_size or device, host if storage.host_cache_size is None else storage.host_cache_size
            )
        )
    return sizes


def check_fit(forecast: Forecast, machines: Sequence[Machine], saved_bytes: int) -> tuple[str | None, list[str]]:
    """Why to refuse the run, if it does not fit with the fewest rows that its sample allows, and what may not fit."""
    if not forecast.plan.config.storage.check_fit:
        return None, []
    certain, likely = find_shortfalls(forecast, machines, saved_bytes)
    advice = "These figures come from a sample of the data; storage.check_fit=false trains in spite of them."
    return f"{certain[0]} `embank plan` has the details. {advice}" if certain else None, likely


def find_shortfalls(forecast: Forecast, machines: Sequence[Machine], saved_bytes: int) -> tuple[list[str], list[str]]:
    """What does not fit with the fewest rows, and what does not with the expected rows."""
    profile = forecast.profile
    shares = np.minimum(profile.fewest_rows(forecast.samples) / np.maximum(forecast.used, 1e-9), 1)
    # The forecast has a row for every id, so it sets no lower bound where rows are turned away or expire.
    shares *= [
        table.admit_after == 1 and not table.expire_after_steps for table in forecast.plan.config.tables.values()
    ]
    fewest = Forecast(forecast.plan, replace(profile, popularity=profile.popularity * shares[:, None]))
    certain = [*_cache_shortfalls(forecast, machines), *_shortfalls(fewest, machines, saved_bytes, "at least")]
    return certain, list(_shortfalls(forecast, machines, saved_bytes, "about"))


def _cache_shortfalls(forecast: Forecast, machines: Sequence[Machine]) -> Iterator[str]:
    """Only a clear one: the first step finds the exact need."""
    needs = [forecast.step_bytes(rank) for rank in range(len(machines))]
    for need, size in sorted(zip(needs, cache_sizes(forecast, machines), strict=True), reverse=True):
        if need > _STEP_MARGIN * size.device:
            yield (
                f"storage.cache_size is too small: a step needs about {format_size(need)} on one shard, which has "
                f"{format_size(size.device)}. Steps vary, so set "
                f"storage.cache_size={format_size(max(needs) * _STEP_MARGIN)} or more, or lower train.batch_size."
            )
            return


def _shortfalls(forecast: Forecast, machines: Sequence[Machine], saved_bytes: int, how: str) -> Iterator[str]:
    """`saved_bytes` of checkpoints are in `run.dir` already."""
    config, rows = forecast.plan.config, forecast.rows(forecast.used)
    checkpoint = max(rows @ forecast.whole_bytes - saved_bytes, 0)
    run_free, run_disk = (np.inf, None) if is_uri(config.run_dir) else _disk_at(config.run_dir)
    if checkpoint > run_free:
        yield (
            f"run.dir needs {how} {format_size(checkpoint)} for a checkpoint of {rows.sum():,.0f} rows, and "
            f"{config.run_dir} has {format_size(run_free)} free. Choose a larger disk or an object store."
        )
    memory, disk = dict.fromkeys(machines, 0.0), dict.fromkeys(machines, 0.0)  # Each under the first rank to use it.
    for rank, (machine, size) in enumerate(zip(machines, cache_sizes(forecast, machines), strict=True)):
        traffic, shares = forecast.traffic(rank, sum(size), forecast.steps), forecast.plan.shares(rank)
        host = next(other for other in machines if other.host == machine.host)
        store = next(other for other in machines if (other.host, other.disk_id) == (machine.host, machine.disk_id))
        disk[store] += forecast.ssd_bytes(rank, traffic).sum()
        if config.cluster.shard_actors:  # Each keeps its part of the checkpoint.
            disk[store] += (machine.disk_id != run_disk) * (rows * shares @ forecast.whole_bytes)
        used = forecast.used * shares
        cache = min(size.device, used @ forecast.row_bytes)
        host_cache = min(size.host, used @ forecast.row_bytes - cache)
        slots = used.sum() * (cache + host_cache) / max(used @ forecast.row_bytes, 1)
        state = forecast.whole_bytes - forecast.record_bytes
        memory[host] += (
            host_cache + slots * _SLOT_BYTES + traffic.evicted_rows @ (state + _STATE_INDEX_BYTES * (state > 0))
        )
        memory[host] += _INDEX_BYTES * np.maximum(forecast.preloaded * shares, traffic.evicted_rows).sum()
        if machine.gpu_memory is None:
            memory[host] += cache
        elif cache > machine.gpu_memory:
            yield (
                f"The cache needs {how} {format_size(cache)} on a GPU that has {format_size(machine.gpu_memory)} "
                "free. Lower storage.cache_size."
            )
    for machine in disk:
        shared = checkpoint * (machine == machines[0] and machine.disk_id == run_disk)
        if disk[machine] and disk[machine] + shared > machine.disk:
            yield (
                f"The rows need {how} {format_size(disk[machine])} of SSD"
                f"{f', and {format_size(shared)} for a checkpoint' if shared else ''}, and {machine.scratch} has "
                f"{format_size(machine.disk)} free. Point storage.dir at a larger disk, add machines, or choose a "
                "narrower dtype or optimizer."
            )
        if memory[machine] > machine.memory:
            yield (
                f"One machine's shards need {how} {format_size(memory[machine])} of memory for their caches, indexes "
                f"and state, and it has {format_size(machine.memory)} free. Lower storage.cache_size or "
                "storage.host_cache_size, offload the optimizer state, "
                "or add machines."
            )
