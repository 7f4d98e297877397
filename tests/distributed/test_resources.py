"""Long runs use no more and more of anything, and running out of memory comes with advice that holds."""

import gc
import os
import re
import sys
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from sp_attn import Layout, ShardedKVCache, SPAttention
from sp_attn.bench.instruments import peak_bytes
from sp_attn.comm.transfer import Exchange
from tests.distributed.harness import DTYPE, ON_GPU, SIZE, needs_ranks

CALLS, REFILL = 2000, 700  # the last REFILL calls, like the warm-up, leave every cache full of the same entries


def usage():
    dist.barrier()
    keys = dist.group.WORLD.get_group_store().num_keys()
    dist.barrier()
    gc.collect()
    tensors = [x for x in gc.get_objects() if issubclass(type(x), torch.Tensor)]
    return {
        "store keys": keys,
        "threads": len(os.listdir("/proc/self/task")),
        "tensors": len(tensors),
        "python blocks": sys.getallocatedblocks(),
    }


@needs_ranks(2)
@pytest.mark.skipif(ON_GPU, reason="tests the host's caches, which are the same on every device")
def test_calls_with_ever_new_shapes_leave_memory_threads_and_keys_flat(device):
    modules = [SPAttention(strategy=strategy, causal=True) for strategy in ("auto", "ulysses", "ring", "gather")]

    def call(number):
        length, attention = 4 + number % 61, modules[number % 4]
        documents = [0, number % 3, length] if number % 5 == 0 else None
        layout = Layout.balanced(documents) if documents else Layout.zigzag(length)
        x = layout.shard(torch.ones(1 + number % 2, length, 1 + number % 47, 8))
        if number % 10 == 1:
            attention(x, x, x, layout, cache=ShardedKVCache())
        elif number % 10 == 2:
            attention(x.requires_grad_(), x, x).sum().backward()
        else:
            attention(x, x, x, layout, cu_seqlens=documents, tag=number)

    for number in range(REFILL):
        call(number)
    before = usage()
    for number in [*range(REFILL, CALLS), *range(REFILL)]:
        call(number)
    after = usage()
    assert (after["store keys"], after["threads"]) == (before["store keys"], before["threads"])
    assert after["tensors"] <= before["tensors"]
    assert after["python blocks"] - before["python blocks"] < CALLS  # one object lost per call would show


@needs_ranks(4)
@pytest.mark.parametrize("backward", [False, True])
def test_running_out_of_memory_names_strategies_that_do_need_less(device, backward):
    layout = Layout.contiguous(256 * SIZE)
    x = torch.ones(1, 256, 4, 128, dtype=DTYPE, device=device, requires_grad=backward)

    def step(**options):
        out = SPAttention(**options)(x, x, x, layout)
        return torch.autograd.grad(out, x, x) if backward else out

    def peak(**options):
        """The profiler misses what gloo's threads free, so a sample can only be too high."""
        return min(peak_bytes(partial(step, **options), device) for _ in range(7))

    def exhaust(*_):
        torch.empty(2**50, dtype=torch.uint8, device=device)

    with (
        mock.patch.object(Exchange, "start", exhaust),
        pytest.raises(torch.OutOfMemoryError if ON_GPU else RuntimeError, match="with strategy='gather'") as raised,
    ):
        step(strategy="gather")
    advised = re.findall(r"strategy='(\w+)'(?:, ulysses_degree=(\d+))?", str(raised.value).split("need less")[1])
    options = [{"strategy": name, "ulysses_degree": int(degree) if degree else None} for name, degree in advised]
    failed, *others = (peak(**named) for named in [{"strategy": "gather"}, *options])
    assert others
    assert max(others) < failed
