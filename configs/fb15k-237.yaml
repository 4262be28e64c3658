# About a minute of training.
data: {path: fb15k-237}
model: {name: complex, dim: 400, init: 0.02}
loss: {name: softmax, relation_weight: 0}
penalty: {name: n3, weight: 0.05}
negatives: {count: 64, chunk: 250, in_batch: true}
train: {epochs: 8, batch_size: 2000, lr: 0.35, optimizer: adagrad}
