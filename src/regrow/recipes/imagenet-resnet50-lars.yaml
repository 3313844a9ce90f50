# ResNet-50 on ImageNet with LARS and a batch of 4,096, until 75.9% top-1; give data.path
base: imagenet-resnet50
batch: {size: 4096, micro: 32}
train: {epochs: 44}
optimizer: {name: lars, lr: 9.5, momentum: 0.9, eta: 1.0e-3, weight_decay: 2.0e-4}
schedule: {name: polynomial, power: 2, end: 1.0e-4, warmup: 5 epochs}
eval: {every: 4 epochs, target: 0.759, stop: true}
