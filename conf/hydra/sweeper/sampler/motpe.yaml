# Optuna has merged MOTPESampler into TPESampler.
# null leaves an argument at Optuna's default.
_target_: optuna.samplers.TPESampler
seed: null
n_startup_trials: null
n_ehvi_candidates: null
consider_prior: null
prior_weight: null
consider_magic_clip: null
consider_endpoints: null
