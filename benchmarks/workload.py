"""Click logs with the shape of MLPerf's DLRM-DCNv2 input: 13 numbers, 26 id lists, 214 ids a sample."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

# fmt: off
ROWS = (40000000, 39060, 17295, 7424, 20265, 3, 7122, 1543, 63, 40000000, 3067956, 405282, 10,
        2209, 11938, 155, 4, 976, 14, 40000000, 40000000, 40000000, 590152, 12973, 108, 36)
# fmt: on
HOT = (3, 2, 1, 2, 6, 1, 1, 1, 1, 7, 3, 8, 1, 6, 9, 5, 1, 1, 1, 12, 100, 27, 10, 3, 1, 1)
DENSE = [f"i{k}" for k in range(13)]
TOP, WARM_UP = [512, 256], 5
_ROW_GROUP = 16384


def zipf(rng, rows, count, skew):
    """Ids in [0, rows) with a power-law popularity; popular ids are scattered, not adjacent."""
    top = (rows + 1.0) ** (1 - skew)
    rank = ((1 + rng.random(count) * (top - 1)) ** (1 / (1 - skew))).astype(np.int64) - 1
    return np.minimum(rank, rows - 1) * 2654435761 % rows


@dataclass(frozen=True)
class Workload:
    rows: tuple[int, ...] = tuple(min(rows, 1_000_000) for rows in ROWS)
    hot: tuple[int, ...] = HOT
    """Ids a sample, for each table."""
    dim: int = 64
    batch_size: int = 2048
    skew: float = 1.2
    """A smaller one spreads the ids wider, so caches miss more."""

    @property
    def tables(self):
        return {f"c{k}": rows for k, rows in enumerate(self.rows)}

    @property
    def bottom(self):
        return [256, self.dim]

    @property
    def row_bytes(self):
        return 4 * (self.dim + 1)  # With rowwise Adagrad's one number.

    def chances(self):
        """Each row's chance of being in a step."""
        edges = (np.arange(1, rows + 2.0) ** (1 - self.skew) for rows in self.rows)
        shares = (np.diff(edge) / (edge[-1] - 1) for edge in edges)
        return np.concatenate([1 - (1 - x) ** (hot * self.batch_size) for x, hot in zip(shares, self.hot, strict=True)])

    def _row_group(self, rng, samples):
        columns = {name: rng.standard_normal(samples, dtype=np.float32) for name in DENSE}
        score = columns["i0"].copy()
        for (name, rows), hot in zip(self.tables.items(), self.hot, strict=True):
            ids = zipf(rng, rows, samples * hot, self.skew)
            score += 0.5 * np.sin(ids[::hot] * 12.9898)
            columns[name] = pa.ListArray.from_arrays(np.arange(samples + 1, dtype=np.int32) * hot, ids)
        columns["label"] = (rng.random(samples) < 1 / (1 + np.exp(-score))).astype(np.int8)
        return pa.table(columns)

    def write(self, path, steps):
        rng, samples = np.random.default_rng(0), steps * self.batch_size
        first = self._row_group(rng, min(samples, _ROW_GROUP))
        with pq.ParquetWriter(path, first.schema) as writer:
            writer.write_table(first)
            for start in range(_ROW_GROUP, samples, _ROW_GROUP):
                writer.write_table(self._row_group(rng, min(samples - start, _ROW_GROUP)))
        return path

    def config(self, path, run_dir, workers=1, cached=1.0):
        """Embank's config, with this share of all rows cached. Below 1, the tables are written to SSD first."""
        # Shards own unequal shares, so with everything cached each one gets room for all of it.
        cache_size = int(sum(self.rows) * self.row_bytes * cached) // (workers if cached < 1 else 1)
        return {
            "run": {"dir": str(run_dir)},
            "data": {"train": str(path), "label": "label", "dense": DENSE},
            "tables": {name: {"dim": self.dim, "features": [name], "rows": rows} for name, rows in self.tables.items()},
            "storage": {"cache_size": cache_size, "bulk_init_chunk_size": "64MiB" if cached < 1 else 0},
            "model": {"options": {"bottom": self.bottom, "top": TOP}},
            "train": {"batch_size": self.batch_size},
            "cluster": {"workers": workers},
            "mlflow": {"tracking_uri": f"sqlite:///{run_dir}/mlflow.db"},
        }
