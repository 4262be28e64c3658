# For a GPU. The published recipe for ComplEx with relation prediction.
data: {path: codex-s}
model: {name: complex, dim: 2000, init: 0.001}
loss: {name: softmax, relation_weight: 0.125}
penalty: {name: n3, weight: 0.01}
negatives: {count: all}
train: {epochs: 500, batch_size: 1000, lr: 0.01, schedule: constant, optimizer: adagrad}
eval: {every: 10}
