# @package _global_
# python -m launcher +example=optuna        (needs the optuna extra)
# The search's direction follows objective.mode.
defaults:
  - override /hydra/sweeper: optuna

objective:
  metric: accuracy
  mode: max

hydra:
  mode: MULTIRUN
  sweeper:
    n_trials: 16
    sampler:
      seed: 0
    params:
      optimizer.lr: tag(log, interval(0.01, 2.0))
      recipe.dropout2: interval(0.0, 0.6)
