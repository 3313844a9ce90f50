# A tiny BERT pretrained on Python's own help topics, with a vocabulary trained on them; no download
task: bert-pretrain
model:
  vocab_size: 1024
  hidden_size: 64
  num_hidden_layers: 2
  num_attention_heads: 2
  intermediate_size: 256
  hidden_dropout_prob: 0
  attention_probs_dropout_prob: 0
data: {length: 24, masked: 0.25, pack: true}
batch: {size: 64, micro: 32}
train: {steps: 1500}
optimizer: {name: adamw, lr: 3.0e-3, betas: [0.9, 0.98], weight_decay: 0.01, clip_norm: 1.0}
schedule: {name: polynomial, warmup: 5%}
eval: {every: 25%, micro: 128}
checkpoint: {every: 25%}
