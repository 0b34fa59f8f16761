"""A small click log with every kind of feature, and a config for it."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

BATCH_SIZE, STEPS = 24, 20


def write(path, row_group_size=None, **columns):
    pq.write_table(pa.table(columns), path, row_group_size=row_group_size)
    return str(path)


def write_clicks(path, samples=BATCH_SIZE * STEPS - 5, seed=0):
    rng = np.random.default_rng(seed)

    def maybe(value):
        return None if rng.random() < 0.1 else value

    history = [[maybe(int(i)) for i in rng.zipf(1.2, rng.integers(6)) % 900] for _ in range(samples)]
    return write(
        path,
        row_group_size=50,
        user=[maybe(int(i)) for i in rng.integers(300, size=samples)],
        item=rng.zipf(1.3, samples) % 900,
        history=history,
        dwell=[rng.uniform(0.5, 2, len(ids)).astype(np.float32) for ids in history],
        tags=[maybe([f"tag{i}" for i in rng.integers(200, size=rng.integers(4))]) for _ in range(samples)],
        price=pa.array([maybe(x) for x in rng.normal(size=samples)], pa.float32()),
        clicked=rng.integers(2, size=samples),
        bought=rng.random(samples) < 0.2,
    )


def click_config(data, sharding="auto"):
    tables = {
        "user": {"dim": 4, "features": ["user"], "rows": 300},
        "item": {
            "dim": 6,
            "features": ["item", "history"],
            "weights": {"history": "dwell"},
            "pooling": "mean",
            "rows": 900,
        },
        "tag_sum": {"dim": 4, "features": ["tags"]},
        "tag_mean": {"dim": 4, "features": ["tags"], "pooling": "mean"},
    }
    return {
        "data": {"train": str(data), "label": "clicked", "dense": ["price"], "shuffle": False},
        "tables": {name: {**table, "sharding": sharding} for name, table in tables.items()},
        "model": {"name": "tests.support.models:Smooth"},
        "train": {"batch_size": BATCH_SIZE, "lr": 0.01},
    }
