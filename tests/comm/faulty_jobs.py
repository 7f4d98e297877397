"""Jobs in which one rank fails, most in the middle of a call.

Their ranks are plain processes, which nothing else stops.
`python -m tests.comm.faulty_jobs FOLDER` runs them side by side, and writes each rank's log and `exits.json` there.
"""

import gc
import json
import os
import signal
import sys
import time
from datetime import timedelta
from itertools import count
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import torch
import torch.distributed as dist

from sp_attn import Layout, SPAttention
from sp_attn.bench.world import init_world
from tests.launching import free_ports

START_TIMEOUT = 150  # seconds for all ranks to start and to compile their kernels
# The group's from then on. On a GPU that many processes share, a healthy exchange can take seconds.
TIMEOUT = 30 if torch.cuda.device_count() else 5  # counting devices, unlike using one, is safe before a fork
EXIT_ALLOWANCE = 20  # for a process to report its error and end, on a busy machine
WRONG_RESULT = 42


class Job(NamedTuple):
    fault: str
    victim: int  # rank 0 also serves the store
    ranks: int
    strategy: str
    exchange: int | None  # how many exchanges of the step the victim starts before it fails; None: before the call
    check: bool = True


# A ring of 3 has 2 exchanges in its forward and 4 in its backward.
JOBS = {
    "killed in a ring": Job("kill", 1, 3, "ring", 1),
    "raises in a ring": Job("raise", 2, 3, "ring", 1),
    "frozen in a ring's backward": Job("freeze", 1, 3, "ring", 3, check=False),
    "the store's host killed in Ulysses": Job("kill", 0, 2, "ulysses", 1),
    "frozen before the call": Job("freeze", 1, 2, "ulysses", None),
}


def fail(fault, note):
    note.write_text(str(time.monotonic()))
    if fault == "raise":
        raise RuntimeError("the fault under test")
    os.kill(os.getpid(), signal.SIGKILL if fault == "kill" else signal.SIGSTOP)


def run_rank(job, note):
    """Ends with 0 only if the fault goes unnoticed."""
    device = init_world(START_TIMEOUT)
    layout, attention = Layout.contiguous(2 * job.ranks), SPAttention(strategy=job.strategy, check=job.check)
    k = torch.ones(1, 2, 2, 128, dtype=torch.bfloat16, device=device, requires_grad=True)
    v = k.detach() * layout.positions().to(device)[:, None, None]

    def step():
        out = attention(k * 0, k, v, layout)  # each output is the mean of all positions
        out.sum().backward()
        if not (out.float() - (layout.seq_len - 1) / 2).abs().max() < 0.05:
            os._exit(WRONG_RESULT)

    step()
    if device.type == "cpu":  # gloo's sends and receives keep the timeout that their group was made with
        group = dist.new_group(timeout=timedelta(seconds=TIMEOUT))
        # A group's first call is its slowest, and on a busy machine may take longer than a fault is given.
        attention = SPAttention(group, strategy=job.strategy, timeout=START_TIMEOUT)
        step()
        attention = SPAttention(group, strategy=job.strategy, check=job.check)
    dist.all_reduce(ready := torch.ones(1, device=device))
    ready.item()  # no rank is still compiling
    dist.distributed_c10d._set_pg_timeout(timedelta(seconds=TIMEOUT))  # PyTorch has no public way to shorten it
    if dist.get_rank() == job.victim and job.exchange is None:
        fail(job.fault, note)
    started = count()

    def faulty(start_exchange):
        def exchange(*arguments, **named):
            if dist.get_rank() == job.victim and next(started) == job.exchange:
                fail(job.fault, note)
            return start_exchange(*arguments, **named)

        return exchange

    exchanges = {name: faulty(getattr(dist, name)) for name in ("all_to_all_single", "batch_isend_irecv")}
    with mock.patch.multiple(dist, **exchanges):
        step()
        step()  # a rank that had all it needed meets the fault here


def start_rank(name, rank, port, folder):
    """Forks, to spare each rank the import of torch. The child leaves through Python's ordinary shutdown."""
    if child := os.fork():
        return child
    ranks = str(JOBS[name].ranks)
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=ranks, LOCAL_WORLD_SIZE=ranks)
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    os.environ["TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC"] = "250"  # the watchdog lingers 4 times this, by default 60 s
    with open(folder / f"{name}.{rank}.log", "w") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    run_rank(JOBS[name], folder / f"{name}.fault")
    sys.exit(0)


def watch(children, folder):
    """Each rank's exit code and its seconds after the fault. Ranks that outlast their time are killed and left out."""
    exits, begun = {name: {} for name in JOBS}, time.monotonic()

    def since_fault(name):
        note = folder / f"{name}.fault"
        return time.monotonic() - float(text) if note.exists() and (text := note.read_text()) else None

    def is_due(name, rank):
        job, elapsed = JOBS[name], since_fault(name)
        if elapsed is None:
            return time.monotonic() - begun < START_TIMEOUT
        return elapsed < TIMEOUT + EXIT_ALLOWANCE and (job.fault, job.victim) != ("freeze", rank)

    try:
        while any(is_due(*member) for member in children.values()):
            time.sleep(0.05)
            child, status = os.waitpid(-1, os.WNOHANG)
            if child:
                name, rank = children.pop(child)
                exits[name][rank] = os.waitstatus_to_exitcode(status), since_fault(name)
    finally:
        for child in children:
            os.kill(child, signal.SIGKILL)
    return exits


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    gc.freeze()  # or each rank's exit walks all of torch's objects, which takes seconds on a busy machine
    children = {
        start_rank(name, rank, port, folder): (name, rank)
        for name, port in zip(JOBS, free_ports(len(JOBS)), strict=True)
        for rank in range(JOBS[name].ranks)
    }
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that `watch` takes the ranks with it
    (folder / "exits.json").write_text(json.dumps(watch(children, folder)))
