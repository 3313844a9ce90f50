# A small pretrained encoder, fine-tuned on a table of texts and labels; give --data.path
task: text
model: {pretrained: sentence-transformers/all-MiniLM-L6-v2}
batch: {size: 32, micro: 16}
train: {epochs: 8}
optimizer: {name: adamw, lr: 2.0e-4, weight_decay: 0.01, clip_norm: 1.0}
schedule: {name: polynomial, warmup: 10%}
eval: {every: 1 epochs}
