"""The demo: a synthetic click log, in which users like some categories and some items are better."""

from pathlib import Path

import numpy as np
import pyarrow as pa

from ..batch import offsets_of
from .writing import write_split

_TRAIN, _EVAL = 120_000, 20_000
_USERS, _ITEMS, _CATEGORIES = 20_000, 100_000, 40


def demo_config() -> Path:
    """Return the path of the demo's config. A wheel carries it inside the package; a checkout has it in configs/."""
    package = Path(__file__).parents[2]
    packaged = package / "demo.yaml"
    return packaged if packaged.exists() else package.parent / "configs" / "demo.yaml"


def write_click_log(folder: Path) -> None:
    """Write the demo's train.parquet and eval.parquet into the folder. The rows are seeded."""
    rng, samples = np.random.default_rng(0), _TRAIN + _EVAL

    def popular(count: int, among: int) -> np.ndarray:
        return (among ** rng.random(count)).astype(np.int64) - 1

    users, items = popular(samples, _USERS), popular(samples, _ITEMS)
    categories = rng.integers(_CATEGORIES, size=_ITEMS)[items]
    price = rng.lognormal(3, 1, _ITEMS)[items]
    viewed = offsets_of(rng.integers(0, 10, samples))
    tastes, styles = rng.normal(size=(_USERS, 2))[users], rng.normal(size=(_CATEGORIES, 2))[categories]
    appeal = rng.normal(size=_ITEMS)[items] + rng.normal(size=_USERS)[users] + (tastes * styles).sum(axis=1) / 2
    chance = 1 / (1 + np.exp(np.log(price) / 2 - appeal))
    log = pa.table(
        {
            "user_id": users,
            "item_id": items,
            "viewed": pa.LargeListArray.from_arrays(viewed, popular(viewed[-1], _ITEMS)),
            "category": pa.array([f"category-{i}" for i in range(_CATEGORIES)]).take(categories),
            "price": price.astype(np.float32),
            "clicked": rng.random(samples) < chance,
        }
    )
    write_split(folder, log.slice(0, _TRAIN), log.slice(_TRAIN), "a synthetic click log")
