# The smallest ResNet on CIFAR-10: minutes on a laptop
task: image
model: {name: resnet8}
data: {name: cifar10, crop: padded, flip: true}
batch: {size: 128, micro: 64}
train: {epochs: 30}
optimizer: {name: sgd, lr: 0.2, momentum: 0.9, nesterov: true, weight_decay: 5.0e-4}
schedule: {name: cosine, warmup: 5%}
eval: {every: 20%}
