"""Checkpointing, autocast and CUDA graphs, and what a warm call must still notice."""

import gc
from contextlib import contextmanager
from functools import partial

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from sp_attn import Layout, SPAttention, UnsupportedError
from sp_attn.call.admission import forget_calls
from sp_attn.plan.schedule import dense
from tests.distributed.harness import DTYPE, ON_GPU, SIZE, assert_values, counting_inputs, forced_grain, needs_ranks
from tests.distributed.wrapping import LENGTH, assert_attention, draw, out_and_gradients

pytestmark = needs_ranks(2, 4)
on_gpu = pytest.mark.skipif(not ON_GPU, reason="needs CUDA")
STRATEGIES = (
    [{"strategy": "hybrid", "ulysses_degree": 2}] if SIZE == 4 else [{"strategy": "ulysses"}, {"strategy": "ring"}]
)
each_strategy = pytest.mark.parametrize("strategy", STRATEGIES, ids=lambda options: options["strategy"])
HEADS = (4, 2)


@each_strategy
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(device, strategy, reentrant):
    attention, layout, whole = SPAttention(causal=True, **strategy), Layout.zigzag(LENGTH), draw(HEADS, 0)
    calls = []
    attention.register_forward_pre_hook(lambda *_: calls.append(None))
    *leaves, dout = (layout.shard(x).to(device) for x in whole)
    out = checkpoint(attention, *(x.requires_grad_() for x in leaves), layout, use_reentrant=reentrant)
    out.backward(dout)
    assert len(calls) == 2
    assert_attention([out, *(x.grad for x in leaves)], whole, layout)


@each_strategy
def test_autocast_casts_the_inputs_and_nothing_inside(device, strategy):
    backend = "auto" if ON_GPU else "reference"  # its fp32 matmuls are what autocast would round
    attention, layout = SPAttention(causal=True, backend=backend, **strategy), Layout.zigzag(LENGTH)
    whole = [x.bfloat16() for x in draw(HEADS, 0)]
    q, k, v, dout = (layout.shard(x).to(device) for x in whole)
    with torch.autocast(device.type, torch.bfloat16):
        got = out_and_gradients(attention, q.float(), k.float(), v, dout, layout)
    plain = out_and_gradients(attention, q, k, v, dout, layout)
    assert [x.dtype for x in got] == [torch.bfloat16, torch.float32, torch.float32, torch.bfloat16]
    assert_attention(got, whole, layout)
    for index in range(1 if ON_GPU else 4):  # a GPU's backward need not repeat exactly
        assert torch.equal(got[index].bfloat16(), plain[index])


@needs_ranks(2)
@pytest.mark.skipif(ON_GPU, reason="validation is the same on every device")
def test_a_warm_call_keeps_every_check(device):
    attention, layout = SPAttention(check=False), Layout.contiguous(8)
    q, k, v = map(layout.shard, counting_inputs(8, device))
    valid = {"q": q, "k": k, "v": v, "layout": layout, "kv_layout": layout, "key_mask": torch.ones(1, 4).bool()}
    valid["sinks"] = torch.full((4,), -torch.inf)
    assert_values(attention(**valid), 3.5)
    alone = torch.distributed.new_subgroups(1)[0]
    changes = [(name, valid[name][..., :3]) for name in ("q", "k", "key_mask", "sinks")]
    changes += [(name, valid[name].int()) for name in ("q", "k", "v", "key_mask", "sinks")]
    changes += [(name, valid[name].to("meta")) for name in ("q", "k", "v", "key_mask", "sinks")]
    changes += [(name, [1]) for name in valid]
    changes += [
        (name, other) for name in ("layout", "kv_layout") for other in (Layout.zigzag(6), Layout.zigzag(4, alone))
    ]
    changes += [("v", v[:, :3]), ("gate", q), ("cache", object()), ("timestep", 0.5), ("cu_seqlens", [0, 8])]
    for name, value in changes:
        with pytest.raises((ValueError, TypeError), match=rf"\b{name}\b"):
            attention(**{**valid, name: value})
    for name in ("q", "k", "v", "sinks"):
        assert attention(**{**valid, name: valid[name].clone().requires_grad_()}).requires_grad


@contextmanager
def graph_and_stream():
    """On a stream of its own. A graph that outlived the test would keep NCCL from shutting down."""
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    torch.cuda.synchronize()
    try:
        with torch.cuda.stream(stream):
            yield graph, stream
    finally:
        torch.cuda.synchronize()
        graph.reset()


@on_gpu
@pytest.mark.parametrize(
    "strategy", [*STRATEGIES, pytest.param({"strategy": "ring", "causal": False}, marks=needs_ranks(4))], ids=str
)
def test_a_cuda_graph_replays_on_new_values_after_its_plan_left_the_cache(device, strategy, monkeypatch):
    monkeypatch.setattr(dense, "TWO_STREAM_WORK", 0)  # the full ring takes two streams
    attention, layout = SPAttention(**{"causal": True, **strategy}), Layout.zigzag(LENGTH)
    inputs = [layout.shard(x).to(device) for x in draw(HEADS, 0)]
    step, replayed = partial(out_and_gradients, attention, *inputs, layout), {}
    with graph_and_stream() as (graph, stream):
        with forced_grain(4 if strategy["strategy"] == "ring" else 1, True):  # empties the cache as it ends
            step()
            with torch.cuda.graph(graph, stream=stream):
                results = step()
        gc.collect()
        litter = [torch.zeros(512, dtype=torch.uint8, device=device) for _ in range(1024)]  # over any freed table
        for seed in (1, 2):
            for static, x in zip(inputs, draw(HEADS, seed), strict=True):
                static.copy_(layout.shard(x))
            graph.replay()
            replayed[seed] = [x.clone() for x in results]
        del litter
    for seed, got in replayed.items():
        assert_attention(got, draw(HEADS, seed), layout, causal=strategy.get("causal", True))


@on_gpu
@needs_ranks(2)
def test_what_a_cuda_graph_cannot_hold_is_refused(device):
    attention, layout = SPAttention(causal=True), Layout.zigzag(LENGTH)
    q, k, v, _ = (layout.shard(x).to(device, DTYPE) for x in draw(HEADS, 0))
    documents = torch.tensor([0, 9, LENGTH], device=device)
    refusals = {
        "cannot run for the first time .* Warm up first": {"layout": layout, "cu_seqlens": [0, 9, LENGTH]},
        "the forward .* Warm up first": {"layout": layout},
        "needs a layout": {},
        "list of ints": {"layout": layout, "cu_seqlens": documents},
    }
    forget_calls()
    attention.explain(q, k, v, layout)  # plans, but runs nothing
    with graph_and_stream() as (graph, stream), torch.cuda.graph(graph, stream=stream):
        q = q + 1  # an empty graph draws a warning
        for message, arguments in refusals.items():
            with pytest.raises(UnsupportedError, match=message):
                attention(q, k, v, **arguments)
