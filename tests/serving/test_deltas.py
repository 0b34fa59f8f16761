import shutil

import numpy as np
import pyarrow.parquet as pq
import pytest

from app.errors import InputError
from app.serving.exports import description
from app.serving.exports.writing import apply
from app.serving.runtime.scorer import Scorer
from tests.support.clicks import write
from tests.support.ranks import train

STEPS, BATCH = 8, 100


def day_config(tmp_path, day):
    """Half of the popular items are new each day, and every step has ids that never come again."""
    rng, samples = np.random.default_rng(day), STEPS * BATCH
    items = np.where(
        rng.random(samples) < 0.7, 60 * day + rng.integers(120, size=samples), rng.integers(2**40, size=samples)
    )
    columns = {
        "y": rng.integers(2, size=samples),
        "item": [f"i{x}" for x in items],
        "shop": rng.integers(30, size=samples),
    }
    tables = {
        "item": {"dim": 32, "features": ["item"], "admit_after": 2, "admit_counters": 8192, "expire_after_steps": 12},
        "shop" if day < 4 else "store": {"dim": 4, "features": ["shop"]},
    }
    return {
        "run": {"dir": f"{tmp_path}/run{day}", "warm_start": f"{tmp_path}/run{day - 1}" if day else None},
        "data": {"train": write(tmp_path / f"day{day}.parquet", **columns), "label": "y"},
        "tables": tables,
        "model": {"options": {"top": [4]}},
        "train": {"batch_size": BATCH},
    }


def run(tree, *overrides):
    return train(tree, f"run.dir={tree['run']['dir']}", *overrides)


def contents(folder):
    names = (path.relative_to(folder) for path in folder.rglob("*") if path.is_file())
    return {name: (folder / name).read_bytes() for name in names if name.name != "MLmodel"}


def test_over_seven_days_rows_and_disk_level_off_and_the_deltas_add_up(tmp_path, exported, monkeypatch):
    monkeypatch.setattr(description, "_FILE_BYTES", 11_000)  # So that the number of files changes on the way.
    rows, disk, exports = [], [], []
    for day in range(7):
        tree = day_config(tmp_path, day)
        rows.append(run(tree, f"cluster.workers={1 + day % 2}").summary.tables["item"]["rows"])
        shutil.rmtree(tmp_path / f"run{day - 1}", ignore_errors=True)
        disk.append(sum(path.stat().st_size for path in (tmp_path / f"run{day}").rglob("*.rows")))
        exports.append(exported(tree["run"]["dir"], f"export{day}", since=STEPS * day or None))
    assert rows[0] < min(rows[1:]) <= max(rows[1:]) < 1.15 * min(rows[1:])
    assert max(disk[1:]) < 1.15 * min(disk[1:])

    last, changed = exported(tmp_path / "run6", "last"), pq.read_table(exports[6] / "tables/item")
    assert (len(changed) < rows[6], set(changed["step"].to_pylist()) <= set(range(49, 57))) == (True, True)
    assert len(pq.read_table(last / "tables/item")) == rows[6]
    apply(list(map(str, exports)), f"{tmp_path}/merged", tmp_path)
    assert contents(tmp_path / "merged") == contents(last)
    apply([str(exports[0]), str(exported(tmp_path / "run6", "week", since=STEPS))], f"{tmp_path}/leap", tmp_path)
    assert contents(tmp_path / "leap") == contents(last)


@pytest.mark.parametrize("options", [{"dtype": "int8"}, {"dtype": "float16", "data": ["day0.parquet"]}])
def test_a_delta_applies_to_its_own_base_and_to_no_other(tmp_path, exported, options):
    options = options | {"data": [str(tmp_path / name) for name in options.get("data", [])]}
    tree, folder = day_config(tmp_path, 0), tmp_path / "run0"
    run(tree, "train.max_steps=2")
    earlier = exported(folder, "earlier", **options)
    fork = shutil.copytree(folder, tmp_path / "fork")
    train(tree, f"run.dir={fork}", "train.max_steps=4", "train.lr=0.5")
    run(tree, "train.max_steps=4")
    bases = {"base": exported(folder, "base", **options), "plain": exported(folder, "plain")}
    run(tree)
    delta = exported(folder, "delta", since=4, **options)
    apply([str(bases["base"]), str(delta)], f"{tmp_path}/merged", tmp_path)
    assert contents(tmp_path / "merged") == contents(exported(folder, "whole", **options))
    for base, message in [
        (earlier, "earlier is of step 2"),
        (exported(fork, "forked", **options), "forked is another model's"),
        (bases["plain"], "plain is float32"),
        (delta, "is a delta"),
    ]:
        with pytest.raises(InputError, match=message):
            apply([str(base), str(delta)], f"{tmp_path}/wrong", tmp_path)
    with pytest.raises(InputError, match="is a delta, which cannot score alone"):
        Scorer(delta)
    with pytest.raises(InputError, match=r"--since is 9. .* from 1 to 8"):
        exported(folder, "future", since=9)
