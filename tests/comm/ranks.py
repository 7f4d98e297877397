"""Running a test's function on a few ranks that have a world of their own, which it may ruin.

The ranks are forked from one process that has imported torch, so a world costs a fraction of a second.
"""

import multiprocessing.connection
import os
import signal
import threading
import time
import traceback
from contextlib import contextmanager
from datetime import timedelta
from functools import partial
from unittest import mock

import torch
import torch.distributed as dist

from sp_attn import Layout, RankMismatchError, SPAttention

CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(["pytest", "torch._dynamo", "sp_attn"])
ON_GPU = torch.cuda.device_count() > 0
LIMIT = 240 if ON_GPU else 90  # seconds for a whole job


class Rank:
    """What a test's function is given."""

    def __init__(self, number, size, barrier, address):
        self.number, self.size, self.address = number, size, address
        self.sync = partial(barrier.wait, LIMIT)  # needs neither the group nor its store
        self.device = torch.device("cuda", number % torch.cuda.device_count()) if ON_GPU else torch.device("cpu")

    def connect(self):
        if isinstance(self.address, int):
            return dist.TCPStore("127.0.0.1", self.address, timeout=timedelta(seconds=LIMIT))
        return dist.FileStore(str(self.address), self.size)

    def init(self, bound=False):
        backend, timeout = "nccl" if ON_GPU else "gloo", timedelta(seconds=LIMIT)
        store, device = self.connect(), self.device if bound and ON_GPU else None
        dist.init_process_group(
            backend, store=store, rank=self.number, world_size=self.size, timeout=timeout, device_id=device
        )

    def start_again(self, bound=False):
        self.sync()
        dist.destroy_process_group()
        self.start_afresh(bound)

    def start_afresh(self, bound=False):
        self.sync()
        store = self.connect()
        for key in store.list_keys():  # the backend would dial its old addresses
            if "sp_attn/" not in key:
                store.delete_key(key)
        self.sync()
        self.init(bound)

    def attend(self, value=1.0, tag=None, **options):
        """Returns `value` if all ranks pass that. Each rank's share of the result differs, so that a mix shows."""
        q = torch.zeros(1, 2, 1, 128, dtype=torch.bfloat16 if ON_GPU else torch.float32, device=self.device)
        attention = SPAttention(strategy="gather", **options)
        out = attention(q, q, q + value * (self.number + 1), Layout.contiguous(2 * self.size), tag=tag)
        return round(out.float().mean().item() * 2 / (self.size + 1), 1)

    def check(self, tag=None, **options):
        """A call in which each rank holds one whole document, so the check is all that they exchange."""
        q, documents = torch.zeros(1, 2, 1, 8), range(0, 2 * self.size + 1, 2)
        attention = SPAttention(strategy="ring", **options)
        attention(q, q, q, Layout.contiguous(2 * self.size), cu_seqlens=documents, tag=tag)


def outcome(function, *arguments, **named):
    """What it returns, or the text of its `RankMismatchError`."""
    try:
        return function(*arguments, **named)
    except RankMismatchError as error:
        return str(error)


@contextmanager
def interrupted_after(seconds):
    """As by Ctrl-C."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
    timer = threading.Timer(seconds, os.kill, (os.getpid(), signal.SIGINT))
    timer.start()
    yield
    timer.join()


def on_ranks(size, function, *arguments, hosts=None, file=None):
    """Each rank's result of `function(rank, *arguments)`.

    `hosts` has a letter for each rank: those with different letters pose as different nodes. The store is served by
    this process, or is `file`.
    """
    server = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    barrier, pipes = CONTEXT.Barrier(size), [CONTEXT.Pipe(duplex=False) for _ in range(size)]
    processes = [
        CONTEXT.Process(
            target=_main,
            args=((number, size, barrier, file or server.port), hosts, function, arguments, pipes[number][1]),
        )
        for number in range(size)
    ]
    results = {}
    try:
        for process, (_, sending) in zip(processes, pipes, strict=True):
            process.start()
            sending.close()
        deadline = time.monotonic() + LIMIT
        waiting = {receiving: number for number, (receiving, _) in enumerate(pipes)}
        while waiting:
            ready = multiprocessing.connection.wait(waiting, deadline - time.monotonic())
            assert ready, f"ranks {list(waiting.values())} hang"
            for pipe in ready:
                number, (failure, result) = waiting.pop(pipe), pipe.recv()
                assert not failure, f"rank {number}: {failure}"
                results[number] = result
    finally:
        for process in processes:
            if process.pid:
                process.kill()
                process.join()
    return [results[number] for number in range(size)]


def _main(identity, hosts, function, arguments, pipe):
    try:
        rank = Rank(*identity)
        torch.set_num_threads(1)
        if ON_GPU:  # NCCL serves ranks that share a GPU only if their hosts differ
            torch.cuda.set_device(rank.device)
            os.environ.update(NCCL_HOSTID=f"rank-{rank.number}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
        if hosts:
            mock.patch("sp_attn.comm.agreement.joining.host_identity", return_value=hosts[rank.number]).start()
        rank.init()
        pipe.send((None, function(rank, *arguments)))
    except BaseException:
        pipe.send((traceback.format_exc(), None))
    time.sleep(LIMIT)  # the other ranks may still need this one
