# MLPerf's DLRM-DCNv2 on the Criteo 1TB click logs, at full size: 204,184,588 rows of width 128.
# It expects MLPerf's multi-hot version of the data, as Parquet: `label`, the counts i0 to i12, and the id lists
# c0 to c25. With Adagrad's state, the rows come to 199 GiB. This config has not been trained to its end.
data:
  train: data/criteo/train
  eval: data/criteo/eval
  label: label
  dense: [i0, i1, i2, i3, i4, i5, i6, i7, i8, i9, i10, i11, i12]
  transforms:
    i0: log1p
    i1: log1p
    i2: log1p
    i3: log1p
    i4: log1p
    i5: log1p
    i6: log1p
    i7: log1p
    i8: log1p
    i9: log1p
    i10: log1p
    i11: log1p
    i12: log1p
tables:
  c0: {dim: 128, features: [c0], rows: 40000000}
  c1: {dim: 128, features: [c1], rows: 39060}
  c2: {dim: 128, features: [c2], rows: 17295}
  c3: {dim: 128, features: [c3], rows: 7424}
  c4: {dim: 128, features: [c4], rows: 20265}
  c5: {dim: 128, features: [c5], rows: 3}
  c6: {dim: 128, features: [c6], rows: 7122}
  c7: {dim: 128, features: [c7], rows: 1543}
  c8: {dim: 128, features: [c8], rows: 63}
  c9: {dim: 128, features: [c9], rows: 40000000}
  c10: {dim: 128, features: [c10], rows: 3067956}
  c11: {dim: 128, features: [c11], rows: 405282}
  c12: {dim: 128, features: [c12], rows: 10}
  c13: {dim: 128, features: [c13], rows: 2209}
  c14: {dim: 128, features: [c14], rows: 11938}
  c15: {dim: 128, features: [c15], rows: 155}
  c16: {dim: 128, features: [c16], rows: 4}
  c17: {dim: 128, features: [c17], rows: 976}
  c18: {dim: 128, features: [c18], rows: 14}
  c19: {dim: 128, features: [c19], rows: 40000000}
  c20: {dim: 128, features: [c20], rows: 40000000}
  c21: {dim: 128, features: [c21], rows: 40000000}
  c22: {dim: 128, features: [c22], rows: 590152}
  c23: {dim: 128, features: [c23], rows: 12973}
  c24: {dim: 128, features: [c24], rows: 108}
  c25: {dim: 128, features: [c25], rows: 36}
embedding:
  optimizer: adagrad
  lr: 0.004
model:
  name: dcn_v2
  options: {bottom: [512, 256, 128], top: [1024, 1024, 512, 256], cross_layers: 3, rank: 512}
train:
  batch_size: 65536
  optimizer: adagrad
  lr: 0.004
cluster:
  workers: 8
