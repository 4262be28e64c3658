# Seconds of training.
data: {path: umls}
model: {name: complex, dim: 200, init: 0.001}
loss: {name: softmax, relation_weight: 0}
penalty: {name: n3, weight: 0.005}
negatives: {count: all}
train: {epochs: 60, batch_size: 256, lr: 0.2, optimizer: adagrad}
