slots: 2
slots_per_gpu: 1
device: cpu
nodes: 1
rendezvous: null
recipe:
  _target_: stored_recipe:Batches
callbacks: {}
script: null
script_args: []
env_set: {}
chdir: false
global_batch_size: 64
aggregation_frequency: 1
micro_batch_size: null
micro_batch_tokens: null
average_aggregated_gradients: true
max_length:
  batches: null
  steps: 2
  epochs: null
  records: null
max_time: null
smoke: false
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
  interval: step
clip_norm: null
skip_spikes: false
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
  fp8: false
  keep_bf16: []
  widen_weights: true
  round_inputs: false
seed: 0
shuffle: true
drop_last: false
loader:
  workers: 0
  streams: auto
  read_ahead: true
reproducible: false
objective:
  metric: loss
  mode: min
early_stop:
  patience: null
prune:
  name: none
  rungs: 3
  divisor: 3.0
ema:
  decay: null
sync_batchnorm: false
keep_eval_mode: false
init_from: null
validate:
  every: null
  batches: null
  at_start: false
run_dir: /project/run
checkpoint:
  every: 10m
  keep: 2
  frozen: true
resume: null
allow_changed_data: false
allow_lost_state: false
upload_to: null
storage_options: {}
max_restarts: 0
timeout: 600.0
startup_timeout: 3600.0
grace_seconds: 60.0
exchange: auto
shard_model: false
shard_optimizer: null
gradient_compression: null
bucket_mb: 25.0
compile: false
cuda_graphs: false
activation_checkpointing: false
tf32: null
profile: false
logger: {}
report: false
rules: native
determined: null
simulated_memory_gb: 80.0
python_path:
- /project
