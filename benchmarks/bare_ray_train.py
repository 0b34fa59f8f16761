"""Prints the time at which a Ray Train loop that does nothing begins, on two workers."""

import os
import sys
import time
from pathlib import Path

if __name__ == "__main__":
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    import ray
    from ray.train import RunConfig, ScalingConfig
    from ray.train.torch import TorchTrainer

    stamp = Path(sys.argv[1], "began")
    ray.init("local", object_store_memory=2**28)
    TorchTrainer(
        lambda: stamp.write_text(str(time.time())),
        scaling_config=ScalingConfig(num_workers=2),
        run_config=RunConfig(storage_path=sys.argv[1]),
    ).fit()
    ray.shutdown()
    print(stamp.read_text())
