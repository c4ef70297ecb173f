# The keys are those of Hydra's Optuna plugin, which is not needed. docs/sweeps.md describes them.
defaults:
  - sampler: tpe
  - _self_

_target_: launcher.sweep.search.Search
n_trials: 20
n_jobs: null
direction: minimize
storage: null
study_name: null
params: null
search_space: null
custom_search_space: null
max_failure_rate: 0.0
