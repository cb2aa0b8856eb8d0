#!/bin/bash
# A job that saves before its time runs out, requeues itself and resumes. From the project folder:
#   sbatch examples/slurm.sh --config scale/ddp --steps 1e8
# Each task is one learner rank. Give a task a CPU for each of its runners too.
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=2
#SBATCH --cpus-per-task=1
#SBATCH --time=04:00:00
#SBATCH --signal=USR1@120
#SBATCH --requeue
#SBATCH --open-mode=append

# A requeued job keeps its id, and the same folder resumes.
srun python run.py "$@" --run_dir "runs/job-$SLURM_JOB_ID" \
    --trainer.num_nodes "$SLURM_NNODES" --trainer.devices "$SLURM_NTASKS_PER_NODE"
code=$?

# 128 + SIGUSR1: saved, and not finished. SIGTERM is scancel, or a preemption that SLURM requeues itself.
if [ "$code" -eq $((128 + $(kill -l USR1))) ]; then
    exec scontrol requeue "$SLURM_JOB_ID"
fi
exit "$code"
