# The settings of this regrow run.
task: image
seed: 0
model:
  name: mlp
  pretrained: null
  hidden:
  - 12
  dropout: 0.0
  permute: null
  tile: 4
  norm: batch
  norm_momentum: 0.1
  label_smoothing: 0.0
data:
  path: []
  val_path: []
  shuffle: true
  name: digits
  class_map: null
  holdout: null
  skip_damaged: false
  size: null
  center_crop: null
  crop: none
  padding: 4
  min_area: 0.08
  flip: false
  mixup: 0.0
  cutmix: 0.0
  generated: null
  fill: random
  on_device: false
batch:
  size: 64
  micro: 32
  drop_last: false
train:
  epochs: null
  steps: 60
optimizer:
  name: adamw
  lr: 0.02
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
  weight_decay: 0.0001
  decoupled: null
  l2: 0.0
  clip_norm: null
  groups: {}
  freeze: []
schedule:
  name: cosine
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
sparsity:
  density: 0.25
  block: 1
  distribution: uniform
  layers: {}
  exclude: []
  init: null
  method: rigl
  every: 10
  ratio: 0.3
  until: 0.75
  delay: 0
  phase: 0.0
  period: 0.5
  pooling: sum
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
out: format-1
log:
  level: info
  progress: true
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
