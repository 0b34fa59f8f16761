"""The shard: cached rows, pooling and row optimizers."""
