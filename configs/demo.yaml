# `embank demo` writes this synthetic click log, then trains on it.
data:
  train: data/demo/train.parquet
  eval: data/demo/eval.parquet
  label: clicked
  dense: [price]
  transforms: {price: log1p}
tables:
  user: {dim: 16, features: [user_id]}
  item: {dim: 16, features: [item_id, viewed], pooling: mean, sharding: row_wise}
  category: {dim: 8, features: [category]}
storage:
  cache_size: 512KiB  # The rows come to about 5 MiB, so most of them live on SSD.
model:
  options: {bottom: [16], top: [64, 32]}
train:
  batch_size: 512
  accumulation_steps: 2
  lr: 0.005
cluster:
  workers: 2
  launcher: auto  # With cluster.workers=1, it needs no Ray.
