# The best sparse transformer that we found for a minute on one core; needs no download
base: lm-small
model: {width: 192, heads: 6}
train: {steps: 3000}
optimizer: {lr: 8.0e-3}
sparsity: {density: 0.2, block: [4, 1], method: set, every: 100, until: 0.75}
