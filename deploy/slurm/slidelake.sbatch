#!/usr/bin/env bash
# Any command on one node's GPUs, with a private Ray on loopback. As an array, each task embeds its own shard.
#   sbatch --gpus=4 --cpus-per-task=48 slidelake.sbatch run study.yaml
#   sbatch --array=0-15 slidelake.sbatch embed COHORT --extractor uni2
# Activate the environment and export SLIDELAKE_LAKE first. If time runs out, submit the same line again.
#SBATCH --job-name=slidelake
#SBATCH --nodes=1
#SBATCH --gpus=1
#SBATCH --cpus-per-task=12
#SBATCH --mem=64G
#SBATCH --time=24:00:00
#SBATCH --signal=B:TERM@120
#SBATCH --requeue
set -euo pipefail

if [[ -n ${SLURM_ARRAY_TASK_ID:-} ]]; then
  # To repeat some of the tasks, export SHARDS as the size of the whole array.
  set -- "$@" --shard "$SLURM_ARRAY_TASK_ID/${SHARDS:-$SLURM_ARRAY_TASK_COUNT}"
fi
# With exec, the warning before the time limit reaches slidelake, which commits what it has finished.
exec slidelake --scratch "${SLURM_TMPDIR:-${TMPDIR:-/tmp}}" "$@"
