#!/usr/bin/env bash
# sbatch examples/slurm.sbatch recipe=gpt max_length.epochs=10
# Each node runs one task, and that task starts one worker per GPU. Submit the job from a folder that all nodes share.
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=4
#SBATCH --cpus-per-task=16
#SBATCH --time=04:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
# Two minutes before the time limit, SLURM sends SIGUSR1. The launchers then save a checkpoint and stop.
#SBATCH --signal=USR1@120

# With resume=auto, the run folder is outputs/slurm-JOBID. A requeued job keeps its id, so it resumes that run.
srun --cpus-per-task="$SLURM_CPUS_PER_TASK" python -m launcher slots=auto resume=auto max_restarts=3 "$@"
status=$?

# Exit status 138 is 128 + SIGUSR1: the run stopped before its end, so put the job back in the queue.
if [ "$status" = 138 ]; then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
