# @package _global_
recipe:
  _target_: launcher.recipes.gpt:Gpt
  data: null
  text_field: text
  layers: 2
  width: 64
  heads: 4
  context: 64
  dropout: 0.0
  validation_tokens: 32768
  version: 2
optimizer:
  _target_: torch.optim.AdamW
  lr: 0.005
scheduler:
  name: cosine
  warmup_steps: 10
clip_norm: 1.0
cuda_graphs: true
global_batch_size: 32
max_length:
  batches: 500
