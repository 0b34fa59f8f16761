import numpy as np
import pyarrow.parquet as pq
import pytest

from app.config import build_config
from app.kernels.hashing import partitions_of
from app.planning.placement import make_plan
from app.sharding.plan import Topology
from app.training.job import prepare_job
from benchmarks.workload import Workload

workload = Workload()


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("workload")
    workload.write(folder / "clicks.parquet", 4)
    return prepare_job(build_config(workload.config(folder / "clicks.parquet", folder)))


@pytest.mark.parametrize(("hosts", "shard_actors"), [("aaaa", 0), ("aabb", 0), ("abcd", 0), ("xaabb", 4)])
def test_the_busiest_of_four_shards_has_little_more_than_the_mean(job, hosts, shard_actors):
    plan = make_plan(job.config, Topology(tuple(hosts), shard_actors), job.profile)
    step, loads = pq.read_table(job.config.data.train[0]).slice(0, workload.batch_size), np.zeros((2, len(hosts)))
    for name, place in zip(workload.tables, plan.places, strict=True):
        ids = step[name].combine_chunks().flatten().to_numpy()
        if place.replicated:
            loads += [[len(ids) / 4], [len(np.unique(ids))]]
        else:
            loads += [
                np.bincount(place.owners(0)[partitions_of(x)], minlength=len(hosts)) for x in (ids, np.unique(ids))
            ]
    assert (loads.max(axis=1) <= 1.2 * loads.sum(axis=1) / 4).all()


def test_auto_splits_the_busiest_table_and_copies_tiny_ones_but_not_beside_shard_actors(job):
    def shardings(hosts, shard_actors=0):
        return [
            place.sharding for place in make_plan(job.config, Topology(tuple(hosts), shard_actors), job.profile).places
        ]

    assert set(shardings("a")) == {"table_wise"}
    assert [shardings("aaaa")[table] for table in (20, 5)] == ["row_wise", "replicated"]
    assert shardings("aaaabbbb")[20] == "table_row_wise"
    assert "replicated" not in shardings("aaaaa", shard_actors=4)
