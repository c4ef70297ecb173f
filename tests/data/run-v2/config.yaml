slots: 3
device: cpu
nodes: 1
rendezvous: null
recipe:
  _target_: /srv/stored_recipe.py:Stored
callbacks:
  total:
    _target_: /srv/stored_recipe.py:Total
script: null
script_args: []
env_set: {}
chdir: false
global_batch_size: 6
aggregation_frequency: 1
micro_batch_size: 2
average_aggregated_gradients: true
max_length:
  batches: null
  steps: 3
  epochs: null
  records: null
max_time: null
smoke: false
optimizer:
  _target_: torch.optim.AdamW
  lr: 0.05
scheduler:
  name: constant
  warmup_steps: 0
  min_lr: 0.0
  total_steps: null
  step_size: 1000
  gamma: 0.1
  interval: step
clip_norm: null
amp:
  enabled: false
  level: O0
  dtype: fp16
  dynamic_loss_scaling: true
  init_scale: 65536.0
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
shuffle: false
drop_last: false
loader:
  workers: 0
  streams: auto
reproducible: false
objective:
  metric: loss
  mode: max
early_stop:
  patience: null
ema:
  decay: 0.5
sync_batchnorm: false
init_from: null
validate:
  every: 2
  batches: null
run_dir: /srv/run
checkpoint:
  every: 10m
  keep: 2
  frozen: false
resume: null
upload_to: null
storage_options: {}
max_restarts: 0
timeout: 600.0
startup_timeout: 3600.0
grace_seconds: 60.0
exchange: auto
shard_model: true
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
