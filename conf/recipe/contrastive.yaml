# @package _global_
recipe:
  _target_: launcher.recipes.contrastive:Contrastive
  width: 16
  embedding: 64
  dropout: 0.1
  data_dir: null
optimizer:
  _target_: torch.optim.Adam
  lr: 0.002
global_batch_size: 256
max_length:
  batches: 200
