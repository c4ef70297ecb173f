slots: 2
device: simulated
nodes: 1
rendezvous: null
recipe:
  _target_: /tmp/stored/stored_recipe.py:Stored
script: null
script_args: []
env_set: {}
chdir: false
global_batch_size: 2
aggregation_frequency: 1
micro_batch_size: 1
average_aggregated_gradients: true
max_length:
  batches: null
  steps: 3
  epochs: null
  records: null
optimizer:
  _target_: torch.optim.SGD
  lr: 1
scheduler:
  name: constant
  warmup_steps: 0
  min_lr: 0.0
  total_steps: null
  step_size: 1000
  gamma: 0.1
clip_norm: null
amp:
  enabled: true
  level: O1
  dtype: fp16
  dynamic_loss_scaling: true
  init_scale: 64.0
  growth_factor: 2.0
  backoff_factor: 0.5
  growth_interval: 2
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
  metric: loss
  mode: min
early_stop:
  patience: null
ema:
  decay: null
sync_batchnorm: false
init_from: null
validate:
  every: null
run_dir: /tmp/stored/run
checkpoint:
  every: 10m
  keep: 2
resume: null
max_restarts: 0
timeout: 600.0
startup_timeout: 3600.0
grace_seconds: 60.0
exchange: auto
shard_optimizer: null
gradient_compression: null
bucket_mb: 25.0
compile: false
tf32: null
profile: false
logger: {}
report: false
rules: native
determined: null
simulated_memory_gb: 80.0
