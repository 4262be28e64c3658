# The long recipe, with the entities' names and a larger encoder. Give them with data.text=FILE.
data: {path: fb15k-237}
model: {name: complex, dim: 2000, init: 0.01}
loss: {name: softmax, relation_weight: 1}
penalty: {name: n3, weight: 0.05}
negatives: {count: 256, chunk: 250, in_batch: true}
train: {epochs: 14, batch_size: 2000, lr: 0.18, optimizer: adagrad}
text: {model: sentence-transformers/all-mpnet-base-v2}
rerank: {effort: 2}
