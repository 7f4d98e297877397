"""A job for two torchrun agents, whose rank 1 is killed once. `FOLDER/done.RANK` gets its results."""

import os
import signal
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist

from sp_attn import Layout, SPAttention
from sp_attn.bench.world import init_world


def forget_the_backends_addresses():
    """With the agents' shared store, gloo and NCCL would dial those of dead workers. Our keys stay."""
    dist.barrier()
    store = dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
    for key in store.list_keys():
        if key.lstrip("/").startswith("default_pg") and "sp_attn" not in key:
            store.delete_key(key)


def main(folder):
    os.environ.update(NCCL_HOSTID=os.environ["RANK"], NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
    device, rank = init_world(60), int(os.environ["RANK"])
    first_attempt = not (folder / "killed").exists()
    attention, layout = SPAttention(strategy="gather", timeout=30), Layout.contiguous(4)
    q = torch.zeros(1, 2, 1, 128, dtype=torch.bfloat16, device=device)
    results = [attention(q, q, q + step + rank, layout, tag=step).float().mean().item() for step in range(3)]
    if first_attempt:
        forget_the_backends_addresses()
        dist.barrier()
        if rank == 1:
            # Rank 0 would fail too, and its agent count a restart, if it were still in the barrier.
            while not (folder / "idle").exists():
                time.sleep(0.01)
            (folder / "killed").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        (folder / "idle").touch()
        time.sleep(120)  # its agent restarts it without counting a failure
    (folder / f"done.{rank}").write_text(f"{results} after {os.environ['TORCHELASTIC_RESTART_COUNT']} restarts")
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
