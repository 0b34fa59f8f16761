"""The engine on one GPU beside plain PyTorch, and TorchRec if it is installed: `python -m benchmarks.gpu`.

It needs torch and Triton, but not Ray, FBGEMM or MLflow.
"""

import argparse
import dataclasses
import importlib.util
import json
import tempfile
import time
from pathlib import Path

import pyarrow.parquet as pq
import torch

from app.models.dlrm import DLRM
from benchmarks.checkpoints import train
from benchmarks.runs import python
from benchmarks.workload import DENSE, TOP, WARM_UP, Workload


def plain_pytorch(workload, path, device):
    """`EmbeddingBag` with sparse gradients and Adagrad. Tables and batches are on the device beforehand."""
    data, names, size = pq.read_table(path), list(workload.tables), workload.batch_size
    tables = [
        torch.nn.EmbeddingBag(rows, workload.dim, mode="sum", sparse=True, device=device) for rows in workload.rows
    ]
    for table in tables:
        torch.nn.init.uniform_(table.weight, -0.05, 0.05)
    model = DLRM(len(DENSE), dict.fromkeys(names, workload.dim), workload.bottom, TOP).to(device)
    optimizers = torch.optim.Adagrad([table.weight for table in tables], 0.05), torch.optim.Adam(model.parameters())
    ids = [
        torch.tensor(data[name].combine_chunks().flatten().to_numpy()).view(len(data), -1).to(device) for name in names
    ]
    dense = torch.stack([torch.tensor(data[name].to_numpy()) for name in DENSE], dim=1).to(device)
    labels = torch.tensor(data["label"].to_numpy()).float().to(device)
    for step, start in enumerate(range(0, len(data), size)):
        if step == WARM_UP:
            labels[0].item()  # Waits for the device.
            began = time.perf_counter()
        batch = slice(start, start + size)
        pooled = {name: table(bags[batch]) for name, table, bags in zip(names, tables, ids, strict=True)}
        torch.nn.functional.binary_cross_entropy_with_logits(model(dense[batch], pooled), labels[batch]).backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    labels[0].item()
    return (len(data) - WARM_UP * size) / (time.perf_counter() - began)


def main(folder, workload, steps, device):
    data = workload.write(folder / "clicks.parquet", steps)

    def embank(cached, *overrides):
        tree = workload.config(data, folder, cached=cached)
        return train(tree, folder, *overrides, device=device)[-1].samples_per_second

    cases = {
        "plain PyTorch": lambda: plain_pytorch(workload, data, device),
        "Embank, all rows cached": lambda: embank(1),
        "Embank, a tenth cached, the rest in host memory": lambda: embank(0.1, "storage.bulk_init_chunk_size=0"),
        "Embank, a tenth cached, the rest on SSD": lambda: embank(0.1, "storage.host_cache_size=0"),
    }
    if importlib.util.find_spec("torchrec"):
        shape = json.dumps(dataclasses.asdict(workload))
        cases["TorchRec"] = lambda: float(python("benchmarks.torchrec_peer", data, shape, 1, 4, device).split()[-1])
    print("| set-up | samples/s | to plain PyTorch |\n| --- | --- | --- |")
    rates = []
    for name, measure in cases.items():
        rates.append(measure())
        print(f"| {name} | {rates[-1]:,.0f} | {rates[-1] / rates[0]:.2f} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=400)
    parser.add_argument("--batch-size", type=int, default=2048)
    parser.add_argument("--device", type=torch.device, default="cuda")
    parser.add_argument("--scratch", default=".", help="a folder on the SSD to measure")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="benchmark-", dir=Path(options.scratch).resolve()) as scratch:
        main(Path(scratch), Workload(batch_size=options.batch_size), options.steps, options.device)
