# @package _global_
# python -m launcher -m +example=submitit optimizer.lr=0.5,1.0        (needs the submitit extra)
# Each job is one task, which starts a worker for each of its GPUs.
defaults:
  - override /hydra/launcher: submitit_slurm

slots: auto

hydra:
  launcher:
    partition: null
    timeout_min: 240
    tasks_per_node: 1
    gpus_per_node: 4
    cpus_per_task: 16
    max_num_timeout: 3
