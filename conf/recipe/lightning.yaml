# @package _global_
recipe:
  _target_: launcher.recipes.from_lightning:Lightning
  _recursive_: true
  module: null
  data: null
optimizer:
  _target_: launcher.recipes.from_lightning:configure_optimizers
global_batch_size: 0  # that of the training loader
validate:
  every: 1epochs
