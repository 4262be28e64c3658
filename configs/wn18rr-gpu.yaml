# For a GPU. The published recipe for ComplEx with relation prediction, with 100 of its 500 epochs.
data: {path: wn18rr}
model: {name: complex, dim: 2000, init: 0.001}
loss: {name: softmax, relation_weight: 0.05}
penalty: {name: n3, weight: 0.1}
negatives: {count: all}
train: {epochs: 100, batch_size: 100, lr: 0.1, schedule: constant, optimizer: adagrad}
eval: {every: 5}
