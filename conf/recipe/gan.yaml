# @package _global_
recipe:
  _target_: launcher.recipes.gan:Gan
  latent: 32
  width: 256
  data_dir: null
optimizer:
  _target_: torch.optim.Adam
  lr: 0.0005
  betas: [0.5, 0.999]
objective:
  metric: distance
  mode: min
cuda_graphs: true
global_batch_size: 64
max_length:
  batches: 3000
