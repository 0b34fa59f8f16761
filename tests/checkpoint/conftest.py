import functools

import pytest

from tests.support.clicks import click_config, write_clicks
from tests.support.plain import PlainModel
from tests.support.ranks import train
from tests.support.s3 import impatient_s3 as impatient_s3


@pytest.fixture(scope="session")
def keys(tmp_path_factory):
    """Every row that the click log trains."""
    return list(PlainModel(click_config(write_clicks(tmp_path_factory.mktemp("keys") / "a.parquet"))).train().rows)


@pytest.fixture
def run_dir(tmp_path):
    return tmp_path / "run"


@pytest.fixture
def data(tmp_path):
    (tmp_path / "data").mkdir()
    write_clicks(tmp_path / "data/b.parquet")
    return tmp_path / "data"


@pytest.fixture
def undisturbed(data, keys):
    """Trains in a folder of its own."""
    shuffled = "data.shuffle=true", "data.window=100", "data.shuffle_streams=3"
    return functools.partial(train, click_config(data), *shuffled, keys=keys)


@pytest.fixture
def resume(undisturbed, run_dir):
    """Trains in `run_dir`, each time with its scratch folder wiped."""
    return functools.partial(undisturbed, f"run.dir={run_dir}")
