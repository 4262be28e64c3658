# Under a minute of training on two cores.
data: {path: fb15k-237}
model: {name: complex, dim: 400, init: 0.02}
loss: {name: softmax, relation_weight: 0}
penalty: {name: n3, weight: 0.05}
negatives: {count: 128, chunk: 500, in_batch: true}
train: {epochs: 7, batch_size: 2000, lr: 0.35, optimizer: adagrad}
