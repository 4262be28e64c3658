# Under a minute of training.
data: {path: kinship}
model: {name: complex, dim: 800, init: 0.001, dropout: 0.2}
loss: {name: softmax, relation_weight: 0.5}
penalty: {name: n3, weight: 0.01}
negatives: {count: all}
train: {epochs: 60, batch_size: 256, lr: 0.2, optimizer: adagrad}
