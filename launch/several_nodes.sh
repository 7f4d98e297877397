#!/usr/bin/env bash
# Runs a script or module on every GPU of several machines, or on RANKS processes of each. Start it on every machine,
# with NODE_RANK counting from 0 and MASTER_ADDR naming machine 0. docs/launch.md has the NCCL settings.
#   NODES=2 NODE_RANK=0 MASTER_ADDR=node0 launch/several_nodes.sh train.py --steps 100
set -euo pipefail

usage() {
  echo "$1" >&2
  echo "usage: NODES=N NODE_RANK=I MASTER_ADDR=HOST [MASTER_PORT=29500] [RANKS=N] $0 (SCRIPT | -m MODULE) [ARGUMENTS...]" >&2
  exit 2
}

[ $# -gt 0 ] || usage "name a script or a module"
[ -n "${MASTER_ADDR:-}" ] || usage "set MASTER_ADDR to the name or address of node 0"
[[ ${NODES:-} =~ ^[1-9][0-9]*$ ]] || usage "set NODES to the number of nodes"
# With a wrong one, torchrun would wait for the missing node until its timeout.
if ! [[ ${NODE_RANK:-} =~ ^(0|[1-9][0-9]*)$ ]] || ((NODE_RANK >= NODES)); then
  usage "set NODE_RANK to this node's number, from 0 to $((NODES - 1))"
fi

# Without this, two NCCL communicators that run at once, such as FSDP's and attention's, can deadlock.
export NCCL_LAUNCH_ORDER_IMPLICIT=${NCCL_LAUNCH_ORDER_IMPLICIT:-1}

exec "${PYTHON:-python3}" -m torch.distributed.run --nnodes "$NODES" --node-rank "$NODE_RANK" \
  --master-addr "$MASTER_ADDR" --master-port "${MASTER_PORT:-29500}" --nproc-per-node "${RANKS:-gpu}" "$@"
