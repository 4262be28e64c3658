# For a GPU. The published recipe for ComplEx with relation prediction, with 200 of its 500 epochs.
data: {path: fb15k-237}
model: {name: complex, dim: 2000, init: 0.001}
loss: {name: softmax, relation_weight: 4}
penalty: {name: n3, weight: 0.05}
negatives: {count: all}
train: {epochs: 200, batch_size: 1000, lr: 0.1, schedule: constant, optimizer: adagrad}
eval: {every: 10}
