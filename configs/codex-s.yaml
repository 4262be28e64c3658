# Under a minute of training.
data: {path: codex-s}
model: {name: complex, dim: 512, init: 0.001}
loss: {name: softmax, relation_weight: 0}
penalty: {name: n3, weight: 0.01}
negatives: {count: 64, chunk: 250, in_batch: true}
train: {epochs: 30, batch_size: 500, lr: 0.2, optimizer: adagrad}
