# BERT-large, first phase: length 128 with LAMB at a batch of 65,536, on the files in ./corpus; for many devices
base: bert-base-128
model: {hidden_size: 1024, num_hidden_layers: 24, num_attention_heads: 16, intermediate_size: 4096}
batch: {size: 65_536, micro: 32}
train: {steps: 7038}
optimizer: {name: lamb, lr: 6.0e-3, eps: 1.0e-6, weight_decay: 0.01, clip_norm: 1.0}
schedule: {name: polynomial, power: 0.5, warmup: 2000, warmup_mode: mask}
eval: {every: 200}
