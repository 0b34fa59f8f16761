"""Which files a path names."""

import logging
import os
from pathlib import Path

import pytest

from app.checkpoint.data_files import DataFile, find_training_files
from app.config import build_config
from app.data.listing.discovery import list_files
from app.data.listing.fingerprints import fingerprint
from app.errors import InputError
from app.planning.report import plan_run
from app.training.job import prepare_job
from tests.support.clicks import write

local_and_by_uri = pytest.mark.parametrize("scheme", ["", "file://"])


def make(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(name)


def listed(folder, *patterns, scheme=""):
    found = list_files("data.train", [f"{scheme}{folder}/{pattern}".rstrip("/") for pattern in patterns])
    return [path.removeprefix(f"{scheme}{folder}/").replace("%3D", "=") for path in found]


@pytest.mark.parametrize("pattern", ["", "*", "**", "**/*.csv"])
@pytest.mark.parametrize(
    "links",
    [
        {"a_link": "day=1"},
        {"itself": ".", "again": "."},
        {"day=1/up": "../.."},
        {"day=1/next": "../day=2", "day=2/previous": "../day=1"},
        {"a.csv": "day=1/a.csv", "broken.csv": "nowhere", "loop.csv": "loop.csv"},
    ],
    ids=["subfolder", "itself", "above", "each other", "file"],
)
def test_a_file_that_links_lead_to_counts_once_under_its_own_name(tmp_path, pattern, links):
    make(tmp_path, "logs/day=1/a.csv", "logs/day=2/b.csv", "beside/c.csv")
    for name, target in links.items():
        (tmp_path / "logs" / name).symlink_to(target)
    assert listed(tmp_path / "logs", pattern) == ["day=1/a.csv", "day=2/b.csv"]


def test_hard_links_and_several_locations_count_once_and_links_that_lead_elsewhere_are_followed(tmp_path):
    make(tmp_path, "logs/a.csv", "disk/b.csv")
    os.link(tmp_path / "logs/a.csv", tmp_path / "logs/a2.csv")
    (tmp_path / "logs/more").symlink_to(tmp_path / "disk")
    (tmp_path / "alias").symlink_to("logs")
    assert listed(tmp_path, "logs") == listed(tmp_path, "alias", "logs") == ["logs/a.csv", "logs/more/b.csv"]


@local_and_by_uri
@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        ("**/*.parquet", ["_day=1/d.parquet", "a.parquet", "x/b.parquet"]),
        ("*/*.parquet", ["_day=1/d.parquet", "x/b.parquet"]),
        ("*/*/*/*.parquet", None),
        ("*/**", ["_day=1/d.parquet", "x/b.parquet", "x/e.txt"]),
        ("[xy]", ["x/b.parquet", "x/e.txt"]),
        ("**.parquet", ["a.parquet"]),
        ("*/_temporary/*/*.parquet", ["x/_temporary/0/c.parquet"]),
        ("x/_temporary", ["x/_temporary/0/c.parquet"]),
    ],
)
def test_a_glob_skips_what_a_folder_does_unless_it_spells_the_name(tmp_path, scheme, pattern, expected):
    make(tmp_path, "a.parquet", "x/b.parquet", "x/_temporary/0/c.parquet", "_day=1/d.parquet", "x/e.txt")
    make(tmp_path, "_temporary/f.parquet", ".trash/g.parquet", "x/b.parquet.crc")
    (tmp_path / "x/empty.parquet").touch()
    if expected:
        assert listed(tmp_path, pattern, scheme=scheme) == expected
    else:
        with pytest.raises(InputError, match="there are no files at"):
            listed(tmp_path, pattern, scheme=scheme)


@local_and_by_uri
@pytest.mark.parametrize("pattern", ["", "table", "table/data", "**/*.parquet", "table/data/*.parquet"])
@pytest.mark.parametrize(
    ("marker", "name"), [("metadata/00001-5f2c.metadata.json", "Iceberg"), (".hoodie/hoodie.properties", "Hudi")]
)
def test_an_iceberg_or_hudi_table_is_refused_by_name(tmp_path, scheme, pattern, marker, name):
    make(tmp_path, f"table/{marker}", "table/data/a.parquet", "beside/b.csv", "beside/metadata/c.csv")
    with pytest.raises(InputError, match=f"data.train: {scheme}{tmp_path}/table is an Apache {name} table"):
        listed(tmp_path, pattern, scheme=scheme)
    assert listed(tmp_path, "**/*.csv", "table/data/a.parquet", scheme=scheme) == [
        "beside/b.csv",
        "beside/metadata/c.csv",
        "table/data/a.parquet",
    ]


@pytest.fixture
def logs(tmp_path):
    for name, rows in {"a.parquet": 1, "b.parquet": 2, "test/c.parquet": 4}.items():
        (path := tmp_path / "logs" / name).parent.mkdir(parents=True, exist_ok=True)
        write(path, y=[1] * rows, id=range(rows))
    return tmp_path / "logs"


def config_of(train, *overrides):
    tree = {"data": {"train": str(train), "label": "y"}, "tables": {"t": {"dim": 2, "features": ["id"]}}}
    return build_config(tree, ["run.dir=/no/such/run", "train.batch_size=1", *overrides])


def rows_of(config):
    job = prepare_job(config)
    return sum(group.rows for group in job.train), sum(group.rows for group in job.eval)


def test_eval_data_inside_the_training_data_is_left_out_with_a_line(logs, caplog):
    caplog.set_level(logging.INFO, "embank")
    (logs.parent / "link").symlink_to(logs / "test")
    for evaluation in (logs / "test", logs / "**/c.*", logs.parent / "link"):
        caplog.clear()
        assert rows_of(config_of(logs, f"data.eval={evaluation}")) == (3, 4)
        assert caplog.messages == [f"Leaving 1 file(s) of data.eval out of data.train, such as {logs}/test/c.parquet."]
    assert plan_run(config_of(logs, f"data.eval={logs}/test"))["steps"] == 3


def test_a_path_that_has_only_eval_data_is_still_trained_on(logs):
    assert rows_of(config_of(logs, f"data.eval={logs}")) == (7, 7)
    assert rows_of(config_of(logs / "test", f"data.eval={logs}")) == (4, 7)


def test_the_run_s_own_folder_is_not_data(logs):
    make(logs, "run/summary.json", "run/files/1.rows")
    assert rows_of(config_of(logs, f"run.dir={logs}/run", f"data.eval={logs}")) == (7, 7)
    assert rows_of(config_of(logs / "test", f"run.dir={logs}")) == (4, 0)


def test_pretrained_rows_inside_the_training_data_are_not_samples(logs):
    vectors = write(logs / "vectors.parquet", id=[1], embedding=[[0.5, 0.5]])
    config = config_of(logs, f"tables.t.init_from={vectors}")
    assert (plan_run(config)["steps"], rows_of(config)) == (7, (7, 0))


def test_a_released_run_keeps_the_files_that_a_new_one_would_leave_out(logs, caplog):
    make(logs, "_temporary/0/d.parquet", "hudi/.hoodie/hoodie.properties", "hudi/e.parquet")
    (logs / "again").symlink_to("test")
    names = "_temporary/0/d", "a", "again/c", "b", "hudi/e", "test/c"
    paths = [f"{logs}/{name}.parquet" for name in names]
    recorded = [DataFile(path, fingerprint(path)) for path in paths]
    config = config_of(logs / "**/*.parquet", f"data.eval={logs}/b.parquet")
    files = find_training_files(config.data, recorded, "/no/such/run")
    assert ([Path(path).resolve() for path in files.paths], files.arrived) == ([Path(x).resolve() for x in paths], 0)
    assert f"trains on 1 file(s) of data.eval, such as {logs}/b.parquet" in caplog.text
    moved = logs.rename(logs.parent / "moved")
    files = find_training_files(config_of(moved / "**/*.parquet").data, files.recorded, "/no/such/run")
    assert files.paths == [f"{moved}/{name.replace('again', 'test')}.parquet" for name in names]
