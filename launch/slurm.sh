#!/usr/bin/env bash
# Runs a script or module on every GPU of a Slurm allocation, or on RANKS processes of each node.
# Checked against stand-ins for srun and scontrol; not run on a real cluster.
#   sbatch --nodes 2 --gpus-per-node 8 launch/slurm.sh train.py --steps 100
#SBATCH --job-name=sp_attn
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
# --exclusive gives all cores and GPUs of a node, but only the default share of its memory.
#SBATCH --mem=0
set -euo pipefail

if [ $# -eq 0 ] || [ -z "${SLURM_JOB_NODELIST:-}" ]; then
  echo "usage: sbatch --nodes N --gpus-per-node G launch/slurm.sh (SCRIPT | -m MODULE) [ARGUMENTS...]" >&2
  exit 2
fi

# sbatch runs a copy of this file from its own folder, so the other script cannot be found beside it.
node_script=${LAUNCH_DIR:-$PWD/launch}/several_nodes.sh
if [ ! -x "$node_script" ]; then
  echo "$node_script is missing; submit from the folder that holds launch/, or set LAUNCH_DIR" >&2
  exit 2
fi

hosts=$(scontrol show hostnames "$SLURM_JOB_NODELIST")
export NODES=$SLURM_JOB_NUM_NODES
export MASTER_ADDR=${MASTER_ADDR:-${hosts%%$'\n'*}}
export MASTER_PORT=${MASTER_PORT:-$((20000 + SLURM_JOB_ID % 10000))}

# One task a node, in which torchrun starts the ranks. A failed node ends the others at once.
# shellcheck disable=SC2016  # SLURM_NODEID is expanded in each task
exec srun --nodes="$NODES" --ntasks="$NODES" --ntasks-per-node=1 --cpu-bind=none --kill-on-bad-exit=1 --export=ALL \
  bash -c 'NODE_RANK=$SLURM_NODEID exec "$0" "$@"' "$node_script" "$@"
