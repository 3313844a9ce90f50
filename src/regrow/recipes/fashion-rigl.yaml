# A 784-300-100-10 MLP on Fashion-MNIST, with 90% of its hidden weights gone
task: image
model: {name: mlp, hidden: [300, 100]}
data: {name: fashion-mnist}
batch: {size: 256, micro: 128}
train: {epochs: 8}
optimizer: {name: sgd, lr: 0.1, momentum: 0.9, weight_decay: 1.0e-4}
schedule: {name: cosine}
sparsity: {density: 0.1, method: rigl, every: 50, ratio: 0.3, until: 0.75}
