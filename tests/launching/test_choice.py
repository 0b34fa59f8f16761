"""Which launcher a config gets, and what a lone worker takes of the machine."""

import os

import pytest
import torch

from app.api.launchers import needs_ray
from app.config.schema import ClusterConfig
from app.errors import InputError
from app.launching.machine import local_device, local_threads


@pytest.mark.parametrize(
    ("cluster", "address", "default", "expected"),
    [
        ({}, "", "ray", True),
        ({}, "", "auto", False),
        ({"launcher": "auto"}, "local", "ray", False),
        ({"launcher": "auto"}, "auto", "ray", True),
        ({"launcher": "local"}, "auto", "ray", False),
        ({"launcher": "ray"}, "", "auto", True),
        ({"workers": [1, 2]}, "", "auto", True),
        ({"shard_actors": 1}, "", "auto", True),
    ],
)
def test_the_launcher_follows_the_key_the_layout_and_the_address(monkeypatch, cluster, address, default, expected):
    monkeypatch.setenv("RAY_ADDRESS", address)
    assert needs_ray(ClusterConfig(**cluster), default) == expected


@pytest.mark.parametrize("layout", [{"workers": [2]}, {"workers": [1, 2]}, {"shard_actors": 1}])
def test_local_with_several_processes_is_refused(layout):
    with pytest.raises(InputError, match="runs one worker and no shard actor"):
        ClusterConfig(launcher="local", **layout)


@pytest.mark.parametrize(
    ("cpus", "files", "expected"),
    [
        (0.5, {}, 1),
        (40, {}, 40),
        ("auto", {"cpu.max": "max 100000\n"}, 16),
        ("auto", {"cpu.max": "350000 100000\n"}, 3),
        ("auto", {"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, 16),
        ("auto", {"cpu/cpu.cfs_quota_us": "50000\n", "cpu/cpu.cfs_period_us": "100000\n"}, 1),
    ],
)
def test_threads_follow_the_config_or_the_container_s_quota(tmp_path, monkeypatch, cpus, files, expected):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(64)))
    (tmp_path / "cpu").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    assert local_threads(ClusterConfig(cpus_per_worker=cpus), tmp_path) == expected


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_without_a_gpu_auto_is_the_cpu_and_cuda_is_refused():
    assert local_device(ClusterConfig()).type == "cpu"
    with pytest.raises(InputError, match="finds no GPU"):
        local_device(ClusterConfig(device="cuda"))
