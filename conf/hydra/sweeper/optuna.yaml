# The keys are those of Hydra's Optuna plugin, which is not needed. docs/guides/sweeps.md describes them.
defaults:
  - sampler: tpe
  - _self_

_target_: launcher.sweep.search.Search
n_trials: 20
n_jobs: null
direction: null # follows objective.mode
storage: null
study_name: null
params: null
custom_search_space: null
# These two are refused. Without them here, Hydra would advise adding them with `+`.
search_space: null
max_failure_rate: null
