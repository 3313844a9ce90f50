# The settings of this regrow run.
task: language
seed: 0
model:
  width: 2
  depth: 1
  heads: 1
  ffn: null
  context: 8
  dropout: 0.0
  bias: false
  embedding: null
  vocab_chunks: null
data:
  path:
  - /tmp/example/text
  val_path: []
  shuffle: true
  tokenizer: bytes
  vocab_size: null
  text_key: text
  holdout: null
  lead_in: 0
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
out: bytes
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
