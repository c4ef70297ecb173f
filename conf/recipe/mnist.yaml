# @package _global_
recipe:
  _target_: launcher.recipes.mnist:Mnist
  n_filters1: 32
  n_filters2: 64
  dropout1: 0.25
  dropout2: 0.5
  data_dir: null
  channels_last: false
optimizer:
  _target_: torch.optim.Adadelta
  lr: 1.0
cuda_graphs: true
global_batch_size: 64
max_length:
  batches: 200
