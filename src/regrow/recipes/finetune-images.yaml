# A pretrained ResNet-50, fine-tuned on your own class folders; give data.path
task: image
model: {pretrained: microsoft/resnet-50}
data: {crop: resized, min_area: 0.5, flip: true}
batch: {size: 32, micro: 16}
train: {epochs: 5}
optimizer: {name: adamw, lr: 2.0e-4, weight_decay: 0.01, groups: {"classifier*": {lr_scale: 10}}}
schedule: {name: cosine, warmup: 10%}
eval: {every: 1 epochs}
