"""TorchRec's samples/s on a workload file: fused FBGEMM kernels, its SDD pipeline, batches preloaded.

usage: python -m benchmarks.torchrec_peer FILE.parquet WORKLOAD_JSON WORKERS THREADS_EACH DEVICE
"""

import json
import os
import sys
import tempfile
import time

import pyarrow as pa
import pyarrow.parquet as pq
import torch
import torch.distributed as dist
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor
from torchrec.datasets.utils import Batch
from torchrec.distributed import DistributedModelParallel, TrainPipelineSparseDist
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.planner import EmbeddingShardingPlanner, ParameterConstraints, Topology
from torchrec.models.dlrm import DLRM, DLRMTrain

from benchmarks.workload import DENSE, TOP, WARM_UP, Workload

SAMPLES = 2**17


def load_batches(workload, path, rank, size):
    # Its rate is steady from the start, so a part of the file is enough.
    data, batches = pa.table(next(pq.ParquetFile(path).iter_batches(SAMPLES))), []
    for start in range(rank * size, len(data) - size + 1, workload.batch_size):
        part = data.slice(start, size).combine_chunks()
        lists = [part[name].chunk(0) for name in workload.tables]
        ids = KeyedJaggedTensor(
            list(workload.tables),
            values=torch.cat([torch.tensor(x.flatten().to_numpy()) for x in lists]),
            lengths=torch.cat([torch.tensor(x.value_lengths().to_numpy()) for x in lists]),
        )
        dense = torch.stack([torch.tensor(part[name].to_numpy()) for name in DENSE], 1)
        batches.append(Batch(dense, ids, torch.tensor(part["label"].to_numpy())))
    return batches


def shard_model(workload, world, device):
    tables = [
        EmbeddingBagConfig(name=name, embedding_dim=workload.dim, num_embeddings=rows, feature_names=[name])
        for name, rows in workload.tables.items()
    ]
    bags = EmbeddingBagCollection(tables, device=torch.device("meta"))
    model = DLRMTrain(DLRM(bags, len(DENSE), workload.bottom, [*TOP, 1], dense_device=device))
    adagrad = {"optimizer": EmbOptimType.EXACT_ROWWISE_ADAGRAD, "learning_rate": 0.05}
    sharders = [EmbeddingBagCollectionSharder(fused_params=adagrad)]
    fused = ParameterConstraints(sharding_types=["table_wise"], compute_kernels=["fused"])
    planner = EmbeddingShardingPlanner(
        Topology(world, device.type),
        batch_size=workload.batch_size // world,
        constraints=dict.fromkeys(workload.tables, fused),
    )
    plan = planner.collective_plan(model, sharders, dist.GroupMember.WORLD)
    return DistributedModelParallel(model, device=device, sharders=sharders, plan=plan)


def run_rank(rank, workload, path, world, threads, device, rendezvous):
    torch.set_num_threads(threads)
    dist.init_process_group(
        "nccl" if device.type == "cuda" else "gloo", init_method=f"file://{rendezvous}", rank=rank, world_size=world
    )
    batches, model = (
        load_batches(workload, path, rank, workload.batch_size // world),
        shard_model(workload, world, device),
    )
    optimizer = torch.optim.Adam([p for name, p in model.named_parameters() if "embedding_bags" not in name], 1e-3)
    pipeline, feed = TrainPipelineSparseDist(model, optimizer, device), iter(batches)
    for step in range(len(batches)):
        if step == WARM_UP:
            began = time.perf_counter()
        pipeline.progress(feed)
    torch.zeros((), device=device).item()  # Waits for the device.
    if rank == 0:
        print((len(batches) - WARM_UP) * workload.batch_size / (time.perf_counter() - began))
    dist.destroy_process_group()


if __name__ == "__main__":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    path, shape, world, threads, device = sys.argv[1:]
    arguments = (
        Workload(**json.loads(shape)),
        path,
        int(world),
        int(threads),
        torch.device(device, 0 if device == "cuda" else None),
    )
    with tempfile.TemporaryDirectory() as scratch:
        torch.multiprocessing.spawn(run_rank, (*arguments, f"{scratch}/rendezvous"), nprocs=int(world))
