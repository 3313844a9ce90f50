# BERT-base, second phase: length 512, from the first phase's run in ./runs/bert-base-128
base: bert-base-128
model: {pretrained: ./runs/bert-base-128}
data: {tokenizer: null, length: 512, max_masked: 80}
batch: {micro: 8}
train: {steps: 100_000}
optimizer: {lr: 5.0e-5}
schedule: {warmup: 1000}
