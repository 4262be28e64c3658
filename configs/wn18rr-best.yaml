# Under half an hour of training.
data: {path: wn18rr}
model: {name: complex, dim: 500, init: 0.001}
loss: {name: softmax, relation_weight: 0}
penalty: {name: n3, weight: 0.1}
negatives: {count: 3500, chunk: 500, in_batch: true}
train: {epochs: 30, batch_size: 500, lr: 0.4, optimizer: adagrad}
rerank: {effort: 10}
