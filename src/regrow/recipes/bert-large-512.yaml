# BERT-large, second phase: length 512 with LAMB, from the first phase's run in ./runs/bert-large-128
base: bert-large-128
model: {pretrained: ./runs/bert-large-128}
data: {tokenizer: null, length: 512, max_masked: 80}
batch: {size: 32_768, micro: 8}
train: {steps: 1563}
optimizer: {lr: 4.0e-3}
schedule: {warmup: 200}
eval: {every: 100}
