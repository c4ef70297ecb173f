# null leaves an argument at Optuna's default.
_target_: optuna.samplers.RandomSampler
seed: null
