# ResNet-20 on CIFAR-10, for 200 epochs
base: cifar10-resnet8
model: {name: resnet20}
train: {epochs: 200}
optimizer: {lr: 0.1}
schedule: {warmup: 1%}
eval: {every: 5%}
