slots: 3
device: cpu
nodes: 1
rendezvous: null
recipe:
  _target_: launcher.recipes.gan:Gan
  latent: 2
  width: 4
  data_dir: null
script: null
script_args: []
global_batch_size: 64
aggregation_frequency: 1
micro_batch_size: 22
average_aggregated_gradients: true
max_length:
  batches: null
  steps: 3
  epochs: null
  records: null
optimizer:
  _target_: torch.optim.Adam
  lr: 0.0005
  betas:
  - 0.5
  - 0.999
scheduler:
  name: cosine
  warmup_steps: 0
  min_lr: 0.0
  total_steps: 6
  step_size: 1000
  gamma: 0.1
clip_norm: null
amp:
  enabled: true
  level: O2
  dtype: fp16
  dynamic_loss_scaling: true
  init_scale: 256.0
  growth_factor: 2.0
  backoff_factor: 0.5
  growth_interval: 2000
  min_scale: 1.0
  max_scale: 16777216.0
  hysteresis: 1
  max_skips: 50
  precision_mode: null
  ops:
    low: []
    fp32: []
    follow: []
    widest: []
  keep_fp32: []
seed: 0
shuffle: true
drop_last: false
loader:
  workers: 0
  streams: auto
reproducible: false
objective:
  metric: distance
  mode: min
early_stop:
  patience: null
ema:
  decay: 0.5
sync_batchnorm: false
init_from: null
validate:
  every: 3
run_dir: /tmp/run-v1-sharded
checkpoint:
  every: 10m
  keep: 2
resume: null
max_restarts: 0
timeout: 600.0
startup_timeout: 3600.0
grace_seconds: 60.0
exchange: auto
shard_optimizer: true
gradient_compression: null
bucket_mb: 25.0
compile: false
tf32: false
profile: false
logger:
  _target_: launcher.runs.logger_tensorboard:TensorBoard
  log_dir: tensorboard
report: false
rules: native
determined: null
