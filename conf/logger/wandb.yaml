_target_: launcher.runs.loggers.wandb:WandB
# null leaves a value to W&B's own settings, such as WANDB_PROJECT, WANDB_ENTITY and WANDB_MODE.
project: null
entity: null
mode: null
name: null
group: null
