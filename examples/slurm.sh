#!/bin/bash
# The paper's run as a chain of day-long jobs: sbatch examples/slurm.sh RUN --data DATA [more flags for train]
# Each job resumes where the last one stopped, and those left over when the run is done end at once.
# RUN must be on a file system that all nodes share.
#SBATCH --job-name=mmvto
#SBATCH --nodes=16
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=96
#SBATCH --time=24:00:00
#SBATCH --signal=TERM@600
#SBATCH --array=1-10%1
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

run=${1:?give the folder of the run}
shift
first_node=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)

# Slurm kills a job KillWait seconds, 30 by default, after its last SIGTERM, which may be too soon for a step and a save.
# So the run stops itself by --max-time; under a shorter --time, --signal above warns it ten minutes ahead; and
# --save-minutes bounds what scancel or preemption, which give no such warning, can lose.
# torchrun too kills its ranks 30 s after a signal. torch 2.11 ignores this setting.
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=570

# In some versions of Slurm, srun does not inherit --cpus-per-task, and would give all of a node's ranks one core.
srun --kill-on-bad-exit --cpus-per-task "$SLURM_CPUS_PER_TASK" torchrun \
    --nnodes "$SLURM_NNODES" --nproc-per-node "$SLURM_GPUS_ON_NODE" \
    --rdzv-backend c10d --rdzv-endpoint "$first_node:29500" --rdzv-id "$SLURM_JOB_ID" \
    -m mmvto_fast train --recipe paper --out "$run" --resume --max-time 23:30:00 --save-minutes 15 "$@"
