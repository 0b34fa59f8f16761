"""A user's own Ray Train program, which test_distributed.py runs."""

import json
import sys
from pathlib import Path

import ray.train
from ray.train.torch import TorchTrainer

from tests.support.own_loop import OwnLoop

TREE, FOLDER = json.loads(sys.argv[1]), Path(sys.argv[2])


def train_loop():
    loop = OwnLoop(TREE, FOLDER / "ssd", "7KiB")
    with loop.tables:
        loop.train(accumulation=2, prefetch=True).save(FOLDER / "saved")


if __name__ == "__main__":
    ray.init("local", num_cpus=2, include_dashboard=False, object_store_memory=2**27)
    TorchTrainer(
        train_loop,
        scaling_config=ray.train.ScalingConfig(num_workers=2),
        run_config=ray.train.RunConfig(storage_path=str(FOLDER / "ray")),
    ).fit()
