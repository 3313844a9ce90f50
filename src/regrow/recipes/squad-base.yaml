# BERT-base fine-tuned on SQuAD 1.1 or 2.0; give --data.path, a folder with the train and dev files
task: squad
model: {pretrained: google-bert/bert-base-uncased}
batch: {size: 32, micro: 4}
train: {epochs: 2}
optimizer: {name: adamw, lr: 5.0e-5, weight_decay: 0.01, clip_norm: 1.0}
schedule: {name: polynomial, warmup: 10%}
eval: {every: 1 epochs}
