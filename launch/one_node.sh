#!/usr/bin/env bash
# Runs a script or module on every GPU of this machine, or on RANKS processes.
#   launch/one_node.sh train.py --steps 100
#   RANKS=4 launch/one_node.sh -m sp_attn.bench
set -euo pipefail

if [ $# -eq 0 ]; then
  echo "usage: [RANKS=N] $0 (SCRIPT | -m MODULE) [ARGUMENTS...]" >&2
  exit 2
fi

# Without this, two NCCL communicators that run at once, such as FSDP's and attention's, can deadlock.
export NCCL_LAUNCH_ORDER_IMPLICIT=${NCCL_LAUNCH_ORDER_IMPLICIT:-1}

exec "${PYTHON:-python3}" -m torch.distributed.run --standalone --nproc-per-node "${RANKS:-gpu}" "$@"
