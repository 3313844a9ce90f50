# A small transformer on bytes of text, with 90% of its layers' weights gone; needs no download
base: lm-dense
optimizer: {lr: 8.0e-3}
sparsity: {density: 0.1, method: rigl, every: 50, ratio: 0.3, until: 0.75}
