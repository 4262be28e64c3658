data:
  train: []
  valid: []
  test: []
  columns: []
  skip: 0
  duplicates: merge
  node_columns: []
  valid_share: 0.05
  test_share: 0.05
  split_relations: []
  split_pairs: false
  fold: 1
model:
  name: ensemble
  dim: 8
  gamma: 0.0
  reciprocal: true
  init: 0.001
  init_distribution: normal
  phase_scale: 1.0
  dropout: 0.0
encoder:
  name: none
  layers: 1
  neighbours: 8
  lr: 0.005
  own_dropout: 0.0
  bases: 2
  composition: mul
  heads: 4
init:
  graph: false
  freeze: none
loss:
  name: softmax
  pairwise: false
  margin: 1.0
  adversarial_temperature: 0.0
  relation_weight: 0.0
penalty:
  name: n3
  weight: 0.0
  p: 3.0
  distinct: false
  negatives: false
negatives:
  count: 256
  chunk: 256
  degree_fraction: 0.0
  in_batch: false
  anchors: false
  by_relation: false
  unseen: false
  local_fraction: 0.75
  typed: false
train:
  batch_size: 256
  lr: 0.1
  matrix_lr_share: 1.0
  schedule: linear
  seed: 0
  optimizer: row_adagrad
  repeats: sum
  precision: auto
  kernels: auto
  checkpoint_seconds: 600.0
parallel:
  devices: auto
  workers: 1
  ranks: 1
  threads: 1
  updaters: 0
  queue_depth: 1
  sync_interval: 0
  partition_relations: false
  table: auto
  stall_seconds: 300.0
  pin_table: false
  cuda_graph: false
eval:
  every: 0.64
  final: true
  sample: 0
  typed: false
  relations: []
  side: both
  final_sample: 0
rerank:
  shortest: 1
