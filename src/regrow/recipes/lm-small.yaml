# The best dense transformer that we found for a minute on one core: what lm-set is measured against
task: language
model: {width: 96, depth: 2, heads: 3, context: 128}
batch: {size: 4, micro: 4}
train: {steps: 4000}
optimizer: {name: adamw, lr: 2.0e-3, betas: [0.9, 0.95], weight_decay: 0.1, clip_norm: 1.0}
schedule: {name: cosine, warmup: 5%}
eval: {every: 25%, micro: 16}
