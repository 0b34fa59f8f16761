# Will a user give a film 4 stars or more? `embank movielens` makes the data: see docs/movielens.md.
data:
  train: data/movielens/train.parquet
  eval: data/movielens/eval.parquet
  label: liked
  dense: [recent_mean, rated_before]
  transforms: {rated_before: log1p}
tables:
  user: {dim: 16, features: [user_id]}
  movie: {dim: 16, features: [movie_id, history], pooling: mean, sharding: row_wise}
  genre: {dim: 16, features: [genres], pooling: mean}
  year: {dim: 16, features: [year]}
storage:
  cache_size: 128KiB  # 1,927 rows on each shard: together, under half of the rows.
model:
  options: {bottom: [32, 16], top: [64, 32]}
train:
  batch_size: 256
cluster:
  workers: 2
  launcher: auto  # With cluster.workers=1, it needs no Ray.
