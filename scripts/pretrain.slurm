#!/usr/bin/env bash
# From the project's folder: sbatch scripts/pretrain.slurm corpus=/shared/corpus out=/shared/runs/pretrain
# Submitting it again resumes the run.
#SBATCH --job-name=gepard
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=8
#SBATCH --gres=gpu:8
#SBATCH --cpus-per-task=8
#SBATCH --time=24:00:00
# SIGTERM five minutes before the limit makes the run save and leave.
#SBATCH --signal=TERM@300
set -euo pipefail

srun --kill-on-bad-exit .venv/bin/gepard-train pretrain trainer.shard_size="$SLURM_NTASKS_PER_NODE" "$@"
