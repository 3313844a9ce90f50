# A small dense transformer on bytes of text: what lm-rigl is measured against
task: language
model: {width: 384, depth: 3, heads: 6, context: 128}
batch: {size: 8, micro: 4}
train: {steps: 1000}
optimizer: {name: adamw, lr: 1.0e-3, betas: [0.9, 0.95], weight_decay: 0.1, clip_norm: 1.0}
schedule: {name: cosine, warmup: 5%}
eval: {every: 25%, micro: 16}
