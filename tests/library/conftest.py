import pytest

import embank
from tests.support.clicks import write_clicks


@pytest.fixture(scope="package")
def clicks(tmp_path_factory):
    return write_clicks(tmp_path_factory.mktemp("clicks") / "train.parquet")


@pytest.fixture
def make(tmp_path):
    """Makes tables that learn by SGD at a rate of 1. Keywords are keys of the one table `item`, fed by `x`."""
    made = []

    def make_tables(tables=None, storage=(), embedding=(), seed=0, **item):
        tables = tables or {"item": {"dim": 4, "features": ["x"], **item}}
        storage = {"dir": tmp_path / "ssd", "cache_size": "1MiB", **dict(storage)}
        made.append(embank.EmbeddingTables(tables, {"optimizer": "sgd", "lr": 1, **dict(embedding)}, storage, seed))
        return made[-1]

    yield make_tables
    for tables in made:
        tables.close()
