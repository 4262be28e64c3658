data:
  path: /tmp/runs_make/later.tsv
  train: []
  valid: []
  test: []
  inference: false
  columns: []
  skip: 0
  time: time
  duplicates: merge
  node_columns: []
  features: []
  valid_share: 0.05
  test_share: 0.05
  split_relations: []
  split_pairs: false
  fold: 1
text:
  model: sentence-transformers/all-MiniLM-L6-v2
model:
  name: complex
  dim: 8
  gamma: 0.0
  reciprocal: true
  init: 0.02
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
  run: /tmp/runs_make/first
  graph: true
  removes: true
  afresh: false
  old_triples: 0
  rehearsed: 1.0
  freeze: none
loss:
  name: softmax
  pairwise: false
  margin: 1.0
  adversarial_temperature: 0.0
  relation_weight: 0.5
  recency: 1.0
  side_weight: 1.0
penalty:
  name: n3
  weight: 0.01
  p: 3.0
  distinct: false
  negatives: false
negatives:
  count: all
  chunk: 32
  degree_fraction: 0.0
  in_batch: false
  anchors: false
  by_relation: false
  unseen: false
  local_fraction: 0.75
  typed: false
train:
  steps: 10
  batch_size: 32
  lr: 0.2
  matrix_lr_share: 1.0
  schedule: linear
  seed: 0
  optimizer: adagrad
  repeats: sum
  precision: auto
  kernels: auto
  checkpoint_seconds: 600.0
parallel:
  devices: cpu
  workers: 1
  ranks: 1
  threads: 1
  updaters: 0
  queue_depth: 1
  sync_interval: 0
  partition_relations: false
  table: host
  stall_seconds: 300.0
  pin_table: false
  cuda_graph: false
  peer_access: false
eval:
  every: 0.0306807
  final: true
  sample: 0
  typed: false
  relations: []
  side: both
  metric: mrr
  final_sample: 0
rerank:
  shortest: 1
