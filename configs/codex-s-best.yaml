# Minutes of training.
data: {path: codex-s}
model: {name: complex, dim: 2048, init: 0.001}
loss: {name: softmax, relation_weight: 0.1}
penalty: {name: n3, weight: 0.01}
negatives: {count: 128, chunk: 250, in_batch: true}
train: {epochs: 30, batch_size: 500, lr: 0.15, optimizer: adagrad}
rerank: {effort: 6}
