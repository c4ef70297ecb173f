# @package _global_
recipe:
  _target_: launcher.recipes.finetune:Finetune
  model: distilbert/distilgpt2
  data: null
  text_field: text
  context: null
  validation_tokens: 4096
  validation_data: null
  test_data: null
  input_field: null
  target_field: null
  new_tokens: null
  lora_rank: 0
  lora_alpha: null
  lora_dropout: 0.0
  lora_modules: all-linear
  export_weights: best
  export_dtype: null
  version: 2
optimizer:
  _target_: torch.optim.AdamW
  lr: 0.00005
scheduler:
  name: linear
clip_norm: 1.0
cuda_graphs: true
global_batch_size: 8
micro_batch_tokens: 1024
max_length:
  epochs: 1
