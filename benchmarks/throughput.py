"""Whole `embank train` runs beside TorchRec, on the same cores. It needs fio."""

import os
import statistics
import sys
from functools import partial

from benchmarks.runs import Run, disk_reads, embank, torchrec
from benchmarks.workload import Workload

MAIN, FLAT, NARROW = Workload(), Workload(skew=1.05), Workload(hot=(1,) * 26, dim=16, batch_size=512)
CURVE = (0.03, 0.1, 0.3, 1.0)


def in_turns(cases, repeats):
    """So that a drift in the machine's speed hits every case. Returns each one's results, slowest first."""
    results = {name: [] for name in cases}
    for _ in range(repeats):
        for name, measure in cases.items():
            results[name].append(measure())
            print(f"{name}: {rate_of(results[name][-1]):,.0f}", file=sys.stderr, flush=True)
    return {name: sorted(runs, key=rate_of) for name, runs in results.items()}


def rate_of(result):
    return result.rate if isinstance(result, Run) else result


def median(results):
    return statistics.median(map(rate_of, results))


def peers(workload, data):
    cores = len(os.sched_getaffinity(0))
    splits = [(workers, cores // workers) for workers in (1, 2, 4, 8, 16) if workers <= cores]
    return {f"TorchRec, {a} x {b} threads": partial(torchrec, workload, data, a, b) for a, b in splits}


def best_peer(results):
    return max(median(runs) for name, runs in results.items() if name.startswith("TorchRec"))


def ratio(case, target, ours, theirs):
    return case, target, f"{median(ours) / theirs:.2f} ({median(ours):,.0f} against {theirs:,.0f} samples/s)"


def headline(folder, steps, repeats):
    data = MAIN.write(folder / "clicks.parquet", steps)
    ours = {"all cached": partial(embank, MAIN, data), "a tenth cached": partial(embank, MAIN, data, cached=0.1)}
    results = in_turns(peers(MAIN, data) | ours, repeats)
    peer, tenth = best_peer(results), results["a tenth cached"][repeats // 2]
    yield ratio("all rows cached", "2.5 times TorchRec", results["all cached"], peer)
    yield ratio("a tenth cached", "1.5 times TorchRec", results["a tenth cached"], peer)
    chances = sorted(MAIN.chances())
    fewest = sum(chances[: -(len(chances) // 10)]) / MAIN.batch_size
    misses = f"{tenth.misses / fewest:.2f} ({tenth.misses:.2f} against {fewest:.2f} a sample)"
    yield "misses at a tenth cached", "at most 1.2 times the ideal cache's", misses


def layouts(folder, steps, repeats):
    data = MAIN.write(folder / "clicks.parquet", steps)
    cases = {
        "1 worker": partial(embank, MAIN, data),
        "2 workers": partial(embank, MAIN, data, workers=2),
        "8 accumulation steps": partial(embank, MAIN, data, "train.accumulation_steps=8"),
    }
    results = in_turns(cases, repeats)
    yield ratio("2 workers against 1", "0.75", results["2 workers"], median(results["1 worker"]))
    yield ratio("8 accumulation steps against 1", "0.85", results["8 accumulation steps"], median(results["1 worker"]))


def flat(folder, steps, repeats):
    data = FLAT.write(folder / "clicks.parquet", steps // 2)
    ours = {"all cached": partial(embank, FLAT, data), "a tenth cached": partial(embank, FLAT, data, cached=0.1)}
    results = in_turns(ours | {"fio": partial(disk_reads, folder)}, repeats)
    limit = min(median(results["all cached"]), median(results["fio"]) / results["a tenth cached"][0].misses)
    yield ratio(
        "a tenth cached, at skew 1.05", "0.75 of the disk's or the CPU's limit", results["a tenth cached"], limit
    )


def narrow(folder, steps, repeats):
    data = NARROW.write(folder / "clicks.parquet", 2 * steps)
    results = in_turns(peers(NARROW, data) | {"Embank": partial(embank, NARROW, data)}, repeats)
    yield ratio("one id per feature, width 16, batch 512", "1.5 times TorchRec", results["Embank"], best_peer(results))


def curve(folder, steps, repeats, picture="throughput.svg"):
    from matplotlib.figure import Figure

    data = MAIN.write(folder / "clicks.parquet", steps)
    ours = {f"{share:.0%} cached": partial(embank, MAIN, data, cached=share) for share in CURVE}
    results = in_turns(peers(MAIN, data) | ours, repeats)
    axes = Figure((6, 3.5), layout="constrained").subplots()
    axes.plot(CURVE, [median(results[name]) for name in ours], "o-", label="Embank, the other rows on SSD")
    axes.axhline(best_peer(results), color="gray", linestyle="--", label="TorchRec, all in memory")
    axes.set(xscale="log", xlabel="share of the rows in the cache", ylabel="samples/s", ylim=(0, None))
    axes.set_xticks(CURVE, [f"{share:.0%}" for share in CURVE])
    axes.legend(frameon=False)
    axes.figure.savefig(picture, metadata={"Date": None, "Creator": None})
    rates = ", ".join(f"{median(results[name]) / best_peer(results):.2f}" for name in ours)
    yield f"{', '.join(ours)} (drawn in {picture})", "", f"{rates} times TorchRec"
    for name in list(ours)[:1]:
        run, record = results[name][0], MAIN.row_bytes + 20
        written = run.total("ssd_write_bytes") - sum(MAIN.rows) * record
        yield f"bytes written per byte evicted, {name}", "", f"{written / run.total('evictions') / MAIN.row_bytes:.2f}"
