from pathlib import Path

import pytest

from app.system.memory import free_memory

UNLIMITED = {1: 9223372036854771712, 2: "max"}


@pytest.fixture
def free_under(tmp_path):
    """What is free for a member of a cgroup, in a tree whose folders have these limits and uses."""

    def free(version, member_of, folders, extra_stat=""):
        mount = tmp_path / "cgroup" / ("memory" if version == 1 else "")
        for name, (limit, used) in folders.items():
            (folder := mount / name).mkdir(parents=True, exist_ok=True)
            limit_file, stat = ("memory.limit_in_bytes", "total_rss") if version == 1 else ("memory.max", "anon")
            (folder / limit_file).write_text(f"{limit or UNLIMITED[version]}\n")
            (folder / "memory.stat").write_text(f"{stat} {used}\nfile 77\n{extra_stat}")
        lines = f"5:cpu,cpuacct:/other\n4:memory:{member_of}\n0::/\n" if version == 1 else f"0::{member_of}\n"
        real_read = Path.read_text
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(
                Path, "read_text", lambda path: lines if path == Path("/proc/self/cgroup") else real_read(path)
            )
            return free_memory(tmp_path / "cgroup")

    return free


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize(
    ("member_of", "folders", "expected"),
    [
        ("/jobs/a", {"jobs/a": (5000, 1000), "jobs/b": (10, 0), "other": (10, 0)}, 4000),
        ("/jobs/a/step", {"jobs/a": (5000, 1500), "jobs/a/step": (None, 1000)}, 3500),
        ("/jobs/a", {"jobs": (9000, 7000), "jobs/a": (5000, 1000)}, 2000),  # Its siblings use most of the parent's.
        ("/docker/c1", {"": (5000, 1000)}, 4000),  # A container's own cgroup is mounted as the root.
        ("/docker/c1/run", {"": (5000, 1000), "run": (3000, 500)}, 2500),
        ("/jobs/a", {"jobs/a": (5000, 6000)}, 0),
    ],
)
def test_the_tightest_limit_of_a_cgroup_and_its_ancestors_counts(free_under, version, member_of, folders, expected):
    assert free_under(version, member_of, folders) == expected


def test_version_1_tells_the_limit_of_an_ancestor_that_is_not_mounted(free_under):
    assert free_under(1, "/pod/c1", {"": (None, 1000)}, "hierarchical_memory_limit 5000\n") == 4000


def test_the_limit_at_which_version_2_throttles_counts(free_under, tmp_path):
    (tmp_path / "cgroup/job").mkdir(parents=True)
    (tmp_path / "cgroup/job/memory.high").write_text("3000\n")
    assert free_under(2, "/job", {"job": (5000, 1000)}) == 2000
