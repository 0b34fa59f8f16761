"""TorchRec's samples/s on a workload file: fused FBGEMM kernels, its SDD pipeline, batches preloaded.

usage: python -m benchmarks.torchrec_peer FILE.parquet WORKERS THREADS_EACH
"""

import os
import sys
import tempfile
import time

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

from benchmarks.workload import BATCH_SIZE, BOTTOM, DENSE, DIM, SPARSE, TABLE_ROWS, TOP, WARM_UP

CPU = torch.device("cpu")


def load_batches(path, rank, size):
    data, batches = pq.read_table(path), []
    for start in range(rank * size, len(data) - size + 1, BATCH_SIZE):
        part = data.slice(start, size).combine_chunks()
        lists = [part[name].chunk(0) for name in SPARSE]
        ids = KeyedJaggedTensor(
            SPARSE,
            values=torch.cat([torch.tensor(x.flatten().to_numpy()) for x in lists]),
            lengths=torch.cat([torch.tensor(x.value_lengths().to_numpy()) for x in lists]),
        )
        dense = torch.stack([torch.tensor(part[name].to_numpy()) for name in DENSE], 1)
        batches.append(Batch(dense, ids, torch.tensor(part["label"].to_numpy())))
    return batches


def shard_model(world):
    tables = [
        EmbeddingBagConfig(name=name, embedding_dim=DIM, num_embeddings=rows, feature_names=[name])
        for name, rows in TABLE_ROWS.items()
    ]
    bags = EmbeddingBagCollection(tables, device=torch.device("meta"))
    model = DLRMTrain(DLRM(bags, len(DENSE), BOTTOM, [*TOP, 1], dense_device=CPU))
    adagrad = {"optimizer": EmbOptimType.EXACT_ROWWISE_ADAGRAD, "learning_rate": 0.05}
    sharders = [EmbeddingBagCollectionSharder(fused_params=adagrad)]
    fused = ParameterConstraints(sharding_types=["table_wise"], compute_kernels=["fused"])
    planner = EmbeddingShardingPlanner(
        Topology(world, "cpu"), batch_size=BATCH_SIZE // world, constraints=dict.fromkeys(SPARSE, fused)
    )
    plan = planner.collective_plan(model, sharders, dist.GroupMember.WORLD)
    return DistributedModelParallel(model, device=CPU, sharders=sharders, plan=plan)


def run_rank(rank, path, world, threads, rendezvous):
    torch.set_num_threads(threads)
    dist.init_process_group("gloo", init_method=f"file://{rendezvous}", rank=rank, world_size=world)
    batches, model = load_batches(path, rank, BATCH_SIZE // world), shard_model(world)
    optimizer = torch.optim.Adam([p for name, p in model.named_parameters() if "embedding_bags" not in name], 1e-3)
    pipeline, feed = TrainPipelineSparseDist(model, optimizer, CPU), iter(batches)
    for step in range(len(batches)):
        if step == WARM_UP:
            began = time.perf_counter()
        pipeline.progress(feed)
    if rank == 0:
        print((len(batches) - WARM_UP) * BATCH_SIZE / (time.perf_counter() - began))
    dist.destroy_process_group()


if __name__ == "__main__":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    world, threads = map(int, sys.argv[2:])
    with tempfile.TemporaryDirectory() as scratch:
        torch.multiprocessing.spawn(run_rank, (sys.argv[1], world, threads, f"{scratch}/rendezvous"), nprocs=world)
