"""Seconds from a node's death until training goes on, beside a first start: `python -m benchmarks.recovery`."""

import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

from tests.support.servers import ray_head, ray_node, wait_until
from tests.support.watched import WatchedRun


def main(folder, deaths=2):
    run = WatchedRun(folder, "cluster={workers: [1, 2], cpus_per_worker: 1}", epochs=100)

    def time_until_training(workers, since):
        def status_with(more_than):
            status = run.read("status.json")
            return status and len(status["workers"]) == workers and status["step"] > more_than and status

        step, started = wait_until(lambda: status_with(-1))["step"], time.monotonic() - since
        wait_until(lambda: status_with(step))
        return f"workers up after {started:.0f} s, training after {time.monotonic() - since:.0f} s"

    with ray_head(folder, "--num-cpus", 1) as cluster, ExitStack() as driver_stack, ExitStack() as spot:
        spot.enter_context(ray_node(folder, cluster, "--num-cpus", 1))
        driver = driver_stack.enter_context(run.start(cluster))
        print("First start:", time_until_training(2, time.monotonic()), flush=True)
        for death in range(deaths):
            if death:
                spot.enter_context(ray_node(folder, cluster, "--num-cpus", 1))
                print("A node arrives:", time_until_training(2, time.monotonic()), flush=True)
            run.wait_for(driver, workers=2)
            spot.close()
            print("A node dies:", time_until_training(1, time.monotonic()), flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
