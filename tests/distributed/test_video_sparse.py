"""Sharded video sparse attention equals that of one device."""

from contextlib import nullcontext

import pytest
import torch
import torch.distributed as dist

from sp_attn import Layout, SPAttention, VideoSparse
from tests import sparse_oracle
from tests.distributed.harness import (
    DTYPE,
    HEAD_DIM,
    ON_GPU,
    RANK,
    counted_bytes,
    forced_grain,
    host_group,
    needs_ranks,
)

SMALL = VideoSparse((5, 6, 7), (4, 4, 4), topk=3)
WAN_480P = VideoSparse((21, 30, 52), sparsity=0.9)


def draw(sparse, heads, kv_heads, batch=1, gated=True):
    """q, k, v, gate and dout."""
    generator = torch.Generator().manual_seed(0)
    counts = heads, kv_heads, kv_heads, heads, heads
    inputs = [torch.randn(batch, sparse.tokens, count, HEAD_DIM, generator=generator).to(DTYPE) for count in counts]
    return inputs if gated else [*inputs[:3], None, inputs[4]]


def results(attention, inputs, layout, device):
    """This rank's rows of the output and of the gradients."""
    q, k, v, gate, dout = (None if x is None else layout.shard(x).to(device) for x in inputs)
    leaves = [x.requires_grad_() for x in (q, k, v, gate) if x is not None]
    out = attention(q, k, v, layout, gate=gate)
    return [out.detach(), *torch.autograd.grad(out, leaves, dout)]


def whole(shards, layout):
    wholes = [x.new_zeros(len(x), layout.seq_len, *x.shape[2:], dtype=torch.float32, device="cpu") for x in shards]
    for target, shard in zip(wholes, shards, strict=True):
        target[:, layout.positions()] = shard.float().cpu()
        dist.all_reduce(target, group=host_group())
    return [x.to(DTYPE) for x in wholes]


CASES = {
    "fewer heads than ranks": (Layout.contiguous, {"heads": 1, "kv_heads": 1}, None),
    "odd heads, no gate": (Layout.zigzag, {"heads": 5, "kv_heads": 5, "gated": False}, None),
    "waves that share K/V": (Layout.zigzag, {"heads": 9, "kv_heads": 3, "batch": 2}, (1, False)),
}


@pytest.mark.parametrize("case", CASES)
def test_output_and_gradients_against_float64(device, case):
    make_layout, shape, grain = CASES[case]
    layout, inputs, attention = (
        make_layout(SMALL.tokens),
        draw(SMALL, **shape),
        SPAttention(sparse=SMALL, softmax_scale=0.2),
    )
    with forced_grain(*grain) if grain else nullcontext():
        cold, warm = (results(attention, inputs, layout, device) for _ in range(2))  # the second takes two streams
    got = whole(warm, layout)
    torch.testing.assert_close(warm, cold, rtol=0, atol=0)
    if RANK == 0:
        sparse_oracle.assert_raster_accurate(got, inputs, SMALL.grid, SMALL.tile, SMALL.topk, 0.2)


@needs_ranks(2, 4, 8)
def test_a_grid_that_does_not_divide_equals_one_device(device):
    sparse = WAN_480P if ON_GPU else VideoSparse((5, 9, 11), sparsity=0.6)
    alone, layout, inputs = dist.new_subgroups(1)[0], Layout.contiguous(sparse.tokens), draw(sparse, 3, 3)
    sharded = results(SPAttention(sparse=sparse), inputs, layout, device)
    single = results(SPAttention(alone, sparse=sparse), inputs, Layout.contiguous(sparse.tokens, alone), device)
    dense = SPAttention(alone)(*(x.to(device) for x in inputs[:3]))
    assert (single[0] - dense).abs().mean() > 0.5 * dense.abs().mean()
    torch.testing.assert_close(sharded, [layout.shard(x) for x in single], rtol=torch.finfo(DTYPE).eps, atol=1e-6)


@needs_ranks(2)
def test_the_gate_travels_with_q_k_and_v(device):
    layout, attention = Layout.contiguous(SMALL.tokens), SPAttention(sparse=SMALL)
    q, k, v, gate, _ = (layout.shard(x).to(device) for x in draw(SMALL, 2, 2))
    with counted_bytes() as moved:
        attention(q, k, v, layout, gate=gate)
    plan = attention.explain(q, k, v, layout, gate=gate)
    assert (moved["calls"], moved["sent"]) == (2, 5 * q.nbytes // 2)
    assert (plan.strategy, plan.bytes_sent) == ("ulysses", moved["sent"])


@needs_ranks(1, 2)
@pytest.mark.parametrize("gated", [True, False])
def test_compiled_equals_eager(device, gated):
    layout, attention, inputs = Layout.zigzag(SMALL.tokens), SPAttention(sparse=SMALL), draw(SMALL, 3, 1, gated=gated)
    torch.compiler.reset()
    compiled = torch.compile(attention, backend="aot_eager", fullgraph=True)
    got, eager = (results(function, inputs, layout, device) for function in (compiled, attention))
    torch.testing.assert_close(got, eager, rtol=0, atol=0)
