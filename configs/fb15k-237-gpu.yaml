data: {path: fb15k-237}
model: {name: complex, dim: 2000, init: 0.001}
loss: {name: softmax, relation_weight: 4}
penalty: {name: n3, weight: 0.05}
negatives: {count: all}
train: {epochs: 150, batch_size: 1000, lr: 0.1, optimizer: adagrad}
