# A sparse MLP on scikit-learn's 8 x 8 digits: seconds to train, nothing to download
task: image
model: {name: mlp, hidden: [256, 128]}
data: {name: digits}
batch: {size: 64, micro: 32}
train: {epochs: 20}
optimizer: {name: sgd, lr: 0.1, momentum: 0.9, weight_decay: 1.0e-4}
schedule: {name: cosine}
sparsity: {density: 0.1, method: rigl, every: 20, ratio: 0.3, until: 0.75}
