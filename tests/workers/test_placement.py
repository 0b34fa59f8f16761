import pytest

from app.config.schema import ClusterConfig
from app.system.memory import free_memory
from app.workers.cluster import Node, Placement, place


@pytest.mark.parametrize(
    ("address", "config", "nodes", "expected"),
    [
        ("", ClusterConfig(workers=[2]), [Node(9, 0)], Placement(4, gpu=False, fits=True)),
        ("", ClusterConfig(workers=[3]), [Node(2, 0)], Placement(0.66, gpu=False, fits=True)),
        ("", ClusterConfig(workers=[4], cpus_per_worker=0.5), [Node(2, 1)], Placement(0.5, gpu=False, fits=True)),
        ("", ClusterConfig(device="cuda"), [Node(2, 0)], Placement(1, gpu=True, fits=False)),
        ("auto", ClusterConfig(workers=[4]), [Node(64, 0), Node(8, 2), Node(12, 2)], Placement(4, gpu=True, fits=True)),
        ("auto", ClusterConfig(workers=[3]), [Node(2, 0)], Placement(1, gpu=False, fits=False)),
        ("auto", ClusterConfig(workers=[1, 3]), [Node(8, 0), Node(8, 0)], Placement(4, gpu=False, fits=True)),
        ("auto", ClusterConfig(workers=[1, 8]), [Node(8, 2)], Placement(4, gpu=True, fits=True)),
        ("auto", ClusterConfig(workers=[2]), [Node(5, 0, held_cpus=11)], Placement(2, gpu=False, fits=True)),
        ("auto", ClusterConfig(), [Node(8, 0, held_gpus=1)], Placement(1, gpu=True, fits=False)),
        ("auto", ClusterConfig(shard_actors=2, shard_resources={"CPU": 3}), [Node(8, 0)], Placement(2, False, True)),
        (
            "auto",
            ClusterConfig(shard_actors=1, shard_resources={"CPU": 4, "ssd": 1}),
            [Node(8, 0), Node(4, 0, resources={"ssd": 1})],
            Placement(8, gpu=False, fits=True),
        ),
    ],
)
def test_workers_share_out_what_the_nodes_have(monkeypatch, address, config, nodes, expected):
    monkeypatch.setenv("RAY_ADDRESS", address)
    assert place(config, nodes) == expected


def test_a_container_s_limit_counts_as_free_memory(tmp_path):
    (tmp_path / "memory.stat").write_text("anon 1000\nfile 3000\n")
    (tmp_path / "memory.max").write_text("5000\n")
    assert free_memory(tmp_path) == 4000
    (tmp_path / "memory.max").write_text("max\n")
    assert free_memory(tmp_path) > 5000
