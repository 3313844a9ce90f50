# The settings of this regrow run.
task: bert-pretrain
seed: 0
model:
  pretrained: null
  vocab_size: 70
  hidden_size: 4
  num_hidden_layers: 1
  num_attention_heads: 1
  intermediate_size: 4
  hidden_act: null
  hidden_dropout_prob: 0.0
  attention_probs_dropout_prob: 0.0
  classifier_dropout: null
  max_position_embeddings: 16
  type_vocab_size: null
  initializer_range: 0.5
  layer_norm_eps: null
  pad_token_id: null
  tie_word_embeddings: null
  vocab_chunks: null
data:
  path:
  - /tmp/example/text
  val_path: []
  shuffle: true
  tokenizer: null
  length: 16
  masked: 0.15
  max_masked: null
  pack: false
  split_documents: true
  text_key: text
  holdout: null
  generated: null
batch:
  size: 2
  micro: null
  drop_last: false
train:
  epochs: null
  steps: 4
optimizer:
  name: sgd
  lr: 0.1
  momentum: 0.0
  nesterov: false
  dampening: 0.0
  betas:
  - 0.9
  - 0.999
  alpha: 0.99
  eps: 1.0e-08
  eta: 0.001
  bias_correction: true
  weight_decay: 0.0
  decoupled: null
  l2: 0.0
  clip_norm: null
  groups: {}
  freeze: []
schedule:
  name: constant
  warmup: 0
  warmup_mode: shift
  duration: null
  end: 0.0
  power: 1.0
  gamma: null
  milestones: []
  table: {}
  interval: 1
  staircase: null
  per_sample: false
precision:
  mode: fp32
  stochastic_rounding: true
  first_moment: fp32
  second_moment: fp32
  tf32: false
  reduced_accumulation: false
  loss_scale: null
  ramp_to: null
  ramp_over: null
  growth_interval: 2000
  max_skips: 30
sparsity: null
compute:
  device: auto
  threads: 1
  compile: false
  exact: true
layout:
  replicas: 1
  stages: 1
  split: []
  placement: []
  memory: null
  schedule: "1f1b"
  shard_optimizer: false
  offload_optimizer: false
  host_embedding: false
  compile_cache: null
  recompute: false
  workers: 0
  prefetch: 2
  worker_start: null
  restarts: 0
out: wordpiece
log:
  level: warning
  progress: false
  metrics: true
  every: 10
  start: null
  window: 10
  patterns: false
  samples: false
  check_finite: false
  mlperf: false
  trackers: []
  histograms: null
  activations: []
  bins: 64
  profile: false
eval:
  enabled: true
  every: null
  start: null
  checkpoints: false
  micro: null
  metric: null
  target: null
  stop: false
checkpoint:
  enabled: true
  every: "10 min"
  start: null
  keep: 3
