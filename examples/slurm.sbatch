#!/usr/bin/env bash
# sbatch examples/slurm.sbatch recipe=gpt max_length.epochs=10
# One task a node, which starts a worker for each GPU. Submit it from a folder that all nodes share.
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=4
#SBATCH --cpus-per-task=16
#SBATCH --time=04:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
# Two minutes before the time is up, the launchers get SIGUSR1, save and stop.
#SBATCH --signal=USR1@120

# With resume=auto the run folder is outputs/slurm-JOBID, and a requeued job keeps its id.
srun --cpus-per-task="$SLURM_CPUS_PER_TASK" python -m launcher slots=auto resume=auto max_restarts=3 "$@"
status=$?

# 138 is 128 + SIGUSR1: there is more to train.
if [ "$status" = 138 ]; then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
