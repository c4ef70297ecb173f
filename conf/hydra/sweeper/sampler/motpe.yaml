# This option is refused, with the advice to use tpe.
_target_: optuna.samplers.MOTPESampler
seed: null
