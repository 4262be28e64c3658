# CompGCN in front of ComplEx. Minutes of training.
data: {path: fb15k-237}
model: {name: complex, dim: 200, init: 0.02}
encoder: {name: compgcn, neighbours: 8, lr: 0.005}
loss: {name: softmax, relation_weight: 0}
penalty: {name: n3, weight: 0.05}
negatives: {count: 64, chunk: 250, in_batch: true}
train: {epochs: 6, batch_size: 2000, lr: 0.3, optimizer: adagrad}
