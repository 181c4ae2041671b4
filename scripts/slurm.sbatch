#!/usr/bin/env bash
# A run that outlives its time limit and preemption. The arguments go to `solo pretrain`:
#
#   sbatch --nodes=2 scripts/slurm.sbatch --config imagenet/dino checkpoint.dir=/shared/runs
#
# Set the tasks on a node to its number of GPUs, and add your partition and account. Submit it from
# a folder that the nodes can write.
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

# solo writes the step of each checkpoint into this file, which outlasts a requeue.
export SOLO_PROGRESS_FILE="$PWD/.solo-progress-$SLURM_JOB_ID"
step_before=$(cat "$SOLO_PROGRESS_FILE" 2>/dev/null)
max_restarts=${SOLO_MAX_RESTARTS:-100}

# In SLURM 22.05 to 23.11, srun does not inherit the job's --cpus-per-task.
srun --kill-on-bad-exit=1 ${SLURM_CPUS_PER_TASK:+"--cpus-per-task=$SLURM_CPUS_PER_TASK"} \
    "${SOLO_PYTHON:-python}" -m solo pretrain "$@"
status=$?

if [[ $status -eq 143 && $terminated == false ]]; then
    if [[ $(cat "$SOLO_PROGRESS_FILE" 2>/dev/null) == "$step_before" ]]; then
        echo "Not requeued: the run saved no new step in this job. Give it a longer --time." >&2
    elif (( ${SLURM_RESTART_COUNT:-0} >= max_restarts )); then
        echo "Not requeued: the job has restarted $max_restarts times (SOLO_MAX_RESTARTS)." \
            "Submit it again to continue the run." >&2
    else
        scontrol requeue "$SLURM_JOB_ID"
        exit "$status"
    fi
fi
rm -f "$SOLO_PROGRESS_FILE"
exit "$status"
