#!/usr/bin/env bash
# From the project's folder: sbatch scripts/dataset.slurm source=/shared/shards out=/shared/corpus
# Submitting it again continues with the shards that are missing.
#SBATCH --job-name=gepard-dataset
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gres=gpu:8
#SBATCH --cpus-per-task=64
#SBATCH --time=24:00:00
# The job outlasts the loss of any node but the first.
#SBATCH --no-kill
set -euo pipefail

python=${PYTHON:-.venv/bin/python}
mapfile -t nodes < <(scontrol show hostnames "$SLURM_JOB_NODELIST")
# Below Ray's own ports, and seldom the same for two jobs on one node.
port=$((7000 + SLURM_JOB_ID % 1000))
address=${nodes[0]}:$port
# Ray runs whatever it is sent, so it must listen only to this job.
RAY_AUTH_TOKEN=$("$python" -c 'import secrets; print(secrets.token_hex(32))')
export RAY_AUTH_MODE=token RAY_AUTH_TOKEN RAY_USAGE_STATS_ENABLED=0

steps=()
trap 'kill "${steps[@]}" 2>/dev/null || true' EXIT
start() {
  srun --nodes=1 --ntasks=1 --cpus-per-task="$SLURM_CPUS_PER_TASK" --nodelist="$1" \
    "$python" -m gepard_train.corpus.ray_node --block --num-cpus="$SLURM_CPUS_PER_TASK" "${@:2}" &
  steps+=($!)
}
start "${nodes[0]}" --head --port="$port"
"$python" -m gepard_train.corpus.ray_node wait "$address" 1
for node in "${nodes[@]:1}"; do
  start "$node" --address="$address"
done
"$python" -m gepard_train.corpus.ray_node wait "$address" "${#nodes[@]}"

# The script itself runs on the first node.
"$python" -m gepard_train dataset ray="$address" "$@"
