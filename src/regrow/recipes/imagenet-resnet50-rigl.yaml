# ResNet-50 on ImageNet, with 90% of its convolutions' weights gone; give data.path
base: imagenet-resnet50
train: {epochs: 100}
sparsity: {density: 0.1, distribution: erk, method: rigl, every: 1000, ratio: 0.3, until: 0.75}
