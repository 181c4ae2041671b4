#!/usr/bin/env bash
# A run that outlives its time limit and preemption. The arguments go to `solo pretrain`:
#
#   sbatch --nodes=2 scripts/slurm.sbatch --config imagenet/dino checkpoint.dir=/shared/runs
#
# Set the tasks on a node to its number of GPUs, and add your partition and account.
#SBATCH --job-name=solo
#SBATCH --ntasks-per-node=4
#SBATCH --gpus-per-node=4
#SBATCH --cpus-per-task=10
#SBATCH --time=24:00:00
#SBATCH --signal=USR1@180
#SBATCH --requeue
#SBATCH --open-mode=append

# Three minutes before the limit, SLURM sends USR1 to the tasks. They save and exit with 143.
# `scancel` and preemption send TERM to this shell too: then whether to requeue is SLURM's decision.
terminated=false
trap 'terminated=true' TERM

srun --kill-on-bad-exit=1 "${SOLO_PYTHON:-python}" -m solo pretrain "$@"
status=$?

if [[ $status -eq 143 && $terminated == false ]]; then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
