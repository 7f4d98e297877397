"""Process set-up: pick this rank's device and join the default process group."""

import os
from datetime import timedelta

import torch
import torch.distributed as dist

# Its default arguments hold the default group, if there is one when the profiler first imports it. That group would
# outlive `destroy_process_group`, and gloo's threads could then abort the process as it exits.
import torch.distributed.nn.functional


def shares_gpus() -> bool:
    """Whether this node runs more ranks than it has GPUs."""
    return 0 < torch.cuda.device_count() < int(os.environ.get("LOCAL_WORLD_SIZE", "1"))


def init_world(timeout_s: float) -> torch.device:
    """Join torchrun's ranks over NCCL, or over gloo without a GPU, and return this rank's device.

    Outside torchrun the world is this one process. A group that already exists is kept.
    """
    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", "0")) % torch.cuda.device_count())
        torch.cuda.set_device(device)
    if dist.is_initialized():
        return device

    if shares_gpus():
        _pose_as_separate_hosts()
    backend = "nccl" if device.type == "cuda" else "gloo"
    timeout = timedelta(seconds=timeout_s)
    device_id = device if device.type == "cuda" and not shares_gpus() else None
    if "RANK" in os.environ:
        dist.init_process_group(backend, timeout=timeout, device_id=device_id)
    else:
        dist.init_process_group(backend, timeout=timeout, store=dist.HashStore(), rank=0, world_size=1)
    return device


def _pose_as_separate_hosts() -> None:
    """NCCL refuses two ranks of one host on one GPU, but serves them over sockets if their hosts differ."""
    os.environ["NCCL_HOSTID"] = f"sp-attn-rank-{os.environ['RANK']}"
    if os.environ["WORLD_SIZE"] == os.environ["LOCAL_WORLD_SIZE"]:
        os.environ["NCCL_SOCKET_IFNAME"] = "lo"
        os.environ["NCCL_IB_DISABLE"] = "1"
