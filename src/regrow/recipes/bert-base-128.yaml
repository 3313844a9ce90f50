# BERT-base, first phase: length 128 with AdamW, on the text or TFRecord files in ./corpus; for many devices
task: bert-pretrain
data: {path: corpus, tokenizer: google-bert/bert-base-uncased, length: 128, max_masked: 20, pack: true}
batch: {size: 256, micro: 32}
train: {steps: 900_000}
optimizer: {name: adamw, lr: 1.0e-4, eps: 1.0e-6, weight_decay: 0.01, clip_norm: 1.0}
schedule: {name: polynomial, warmup: 10_000}
eval: {every: 10_000}
