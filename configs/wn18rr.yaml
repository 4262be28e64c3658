# About a minute of training.
data: {path: wn18rr}
model: {name: complex, dim: 200, init: 0.001}
loss: {name: softmax, relation_weight: 0}
penalty: {name: n3, weight: 0.1}
negatives: {count: 256, chunk: 250, in_batch: true}
train: {epochs: 30, batch_size: 500, lr: 0.6, optimizer: adagrad}
