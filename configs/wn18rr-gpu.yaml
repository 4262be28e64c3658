data: {path: wn18rr}
model: {name: complex, dim: 2000, init: 0.001}
loss: {name: softmax, relation_weight: 0.05}
penalty: {name: n3, weight: 0.1}
negatives: {count: all}
train: {epochs: 60, batch_size: 500, lr: 0.3, optimizer: adagrad}
