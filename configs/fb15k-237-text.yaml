# The short recipe, with the entities' names and a larger encoder. Give them with data.text=FILE.
data: {path: fb15k-237}
model: {name: complex, dim: 400, init: 0.02}
loss: {name: softmax, relation_weight: 0}
penalty: {name: n3, weight: 0.05}
negatives: {count: 100, chunk: 50, degree_fraction: 0.7, in_batch: true, by_relation: true}
train: {epochs: 12, batch_size: 2000, lr: 0.15, schedule: arch, optimizer: adagrad}
text: {model: sentence-transformers/all-mpnet-base-v2}
rerank: {effort: 2}
