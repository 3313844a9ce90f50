# ResNet-20 on CIFAR-10, with 90% of its convolutions' weights gone
base: cifar10-resnet20
sparsity: {density: 0.1, distribution: erk, method: rigl, every: 100, ratio: 0.3, until: 0.75}
