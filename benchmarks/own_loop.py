"""The workload in a user's loop over `EmbeddingTables`: `python -m benchmarks.own_loop DATA CACHED PREFETCH`.

It reads the same Parquet file and trains the same DLRM as `embank train`, and prints samples/s once the cache is full.
"""

import sys
import time
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import torch

import embank
from app.models.dlrm import DLRM
from benchmarks.workload import DENSE, WARM_UP, Workload


def batches(workload, data):
    for batch in pq.ParquetFile(data).iter_batches(workload.batch_size):
        dense = torch.from_numpy(np.stack([batch[name] for name in DENSE], axis=1))
        yield batch, dense, torch.from_numpy(np.asarray(batch["label"], np.float32))


def train(workload, data, cached, prefetch):
    config = workload.config(data, data.parent, cached=cached)
    tables = embank.EmbeddingTables(config["tables"], storage={"dir": data.parent, **config["storage"]})
    model = DLRM(len(DENSE), tables.feature_dims, **config["model"]["options"])
    optimizer = torch.optim.Adam(model.parameters(), fused=True)
    steps, start = batches(workload, data), None
    for features, dense, labels in tables.prefetch(steps, lambda step: step[0]) if prefetch else steps:
        torch.nn.functional.binary_cross_entropy_with_logits(model(dense, tables(features)), labels).backward()
        tables.step()
        optimizer.step()
        optimizer.zero_grad()
        if not start and tables.steps >= WARM_UP:
            is_full = cached == 1 or any(table["evictions"] for table in tables.stats().values())
            start = (tables.steps, time.perf_counter()) if is_full else None
    return (tables.steps - start[0]) * workload.batch_size / (time.perf_counter() - start[1])


if __name__ == "__main__":
    print(train(Workload(), Path(sys.argv[1]), float(sys.argv[2]), sys.argv[3] == "True"))
