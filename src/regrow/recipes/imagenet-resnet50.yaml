# ResNet-50 on ImageNet with SGD, for 90 epochs; give data.path
task: image
model: {name: resnet50, label_smoothing: 0.1}
data: {crop: resized, flip: true}
batch: {size: 256, micro: 32}
train: {epochs: 90}
optimizer: {name: sgd, lr: 0.1, momentum: 0.9, weight_decay: 1.0e-4}
schedule: {name: cosine, warmup: 5 epochs}
eval: {every: 1 epochs}
