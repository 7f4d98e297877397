"""Overlap changes no result, `deterministic=True` repeats, and a warm call never waits for the device."""

import gc
import random
from contextlib import contextmanager
from types import SimpleNamespace
from typing import NamedTuple
from unittest import mock

import pytest
import torch

from sp_attn import Layout, SPAttention
from sp_attn.call.admission import forget_calls
from sp_attn.plan.schedule import dense
from sp_attn.runtime import loop
from tests.distributed.harness import ON_GPU, RANK, SIZE, Case, forced_grain, needs_ranks
from tests.distributed.wrapping import LENGTH, assert_attention, check_wrapped, draw, out_and_gradients

on_gpu = pytest.mark.skipif(not ON_GPU, reason="needs CUDA")
REPEATS = 200
BACKWARD_EVERY = 20  # collectives are slow where ranks share a GPU, and a backward has the most
DOCUMENTS = [0, 9, 40, LENGTH]


class Pipeline(NamedTuple):
    options: dict
    heads: tuple
    heads_per_wave: int
    documents: list | None = None
    causal: bool = True


PIPELINES = [
    pytest.param(Pipeline({"strategy": "ulysses"}, (6, 2), 1), id="ulysses_waves_share_kv", marks=needs_ranks(2)),
    pytest.param(Pipeline({"strategy": "gather"}, (4, 2), 2), id="gather_in_waves", marks=needs_ranks(2)),
    pytest.param(Pipeline({"strategy": "ring"}, (4, 2), 4, DOCUMENTS), id="ring_documents", marks=needs_ranks(4)),
]
STAGGERED = pytest.param(Pipeline({"strategy": "ring"}, (4, 2), 2, causal=False), id="staggered", marks=needs_ranks(4))
HYBRID = pytest.param(
    Pipeline({"strategy": "hybrid", "ulysses_degree": 2}, (4, 2), 1), id="hybrid", marks=needs_ranks(4)
)


@contextmanager
def around_each_step():
    """Yields hooks: `action` is called before and after each step of a schedule, and `seen` has their kinds."""
    hooks, bind = SimpleNamespace(action=None, seen=set()), loop.bind

    def bind_with_hooks(step, context):
        action = bind(step, context)

        def hooked(run):
            hooks.seen.add(type(step).__name__)
            hooks.action()
            action(run)
            hooks.action()

        return hooked

    forget_calls()
    with mock.patch.object(loop, "bind", bind_with_hooks):
        yield hooks
    forget_calls()


def disturbance(device, rng):
    """Holds up the current stream, and overwrites memory that the allocator considers free on it."""

    def disturb():
        if rng.random() < 0.2:
            torch.cuda._sleep(rng.randrange(2_000_000))  # cycles: up to about a millisecond
        if rng.random() < 0.3:
            torch.full((2 ** rng.randrange(9, 18),), 255, dtype=torch.uint8, device=device)  # NaN in any float dtype

    return disturb


@on_gpu
@pytest.mark.parametrize("pipeline", [*PIPELINES, STAGGERED])
def test_delays_on_any_stream_change_nothing(device, pipeline, monkeypatch):
    monkeypatch.setattr(dense, "TWO_STREAM_WORK", 0)
    attention = SPAttention(causal=pipeline.causal, deterministic=True, check=False, **pipeline.options)
    layout, disturb = Layout.zigzag(LENGTH), disturbance(device, random.Random(RANK))
    wholes = [draw(pipeline.heads, seed) for seed in range(3)]  # so that a buffer left from the last call is wrong
    inputs = [[layout.shard(x).to(device) for x in whole] for whole in wholes]

    def step(tensors, backward):
        disturb()
        q, k, v, dout = (x.clone() for x in tensors)  # late, and freed at once
        if backward:
            return out_and_gradients(attention, q, k, v, dout, layout, cu_seqlens=pipeline.documents)
        return [attention(q, k, v, layout, cu_seqlens=pipeline.documents)]

    with forced_grain(pipeline.heads_per_wave, True), around_each_step() as hooks:
        hooks.action = torch.cuda.synchronize
        expected = [{backward: step(tensors, backward) for backward in (False, True)} for tensors in inputs]
        torch.cuda.synchronize()
        hooks.action = disturb
        with torch.cuda.stream(torch.cuda.Stream()):
            differs = []  # stays on the device, so that the host runs ahead
            for repeat in range(REPEATS):
                turn, backward = repeat % len(inputs), repeat % BACKWARD_EVERY == 0
                pairs = zip(step(inputs[turn], backward), expected[turn][backward], strict=True)
                differs.append(torch.stack([(got != wanted).any() for got, wanted in pairs]).any())
        torch.cuda.synchronize()
    assert hooks.seen >= {"Send", "Wait", "Pack", "Attend", "AttendBackward"}
    assert pipeline.causal or "Await" in hooks.seen
    assert torch.stack(differs).nonzero().flatten().tolist() == []
    assert_attention(expected[0][True], wholes[0], layout, pipeline.documents, pipeline.causal)


@on_gpu
@needs_ranks(4, 8)
def test_a_ring_on_two_streams_with_a_key_mask_and_sinks(device, monkeypatch):
    def second_call(block):
        return lambda *arguments, **named: [block(*arguments, **named) for _ in range(2)][1]

    monkeypatch.setattr(dense, "TWO_STREAM_WORK", 0)
    strategy = {"strategy": "hybrid", "ulysses_degree": 2} if SIZE == 8 else {"strategy": "ring"}
    holes = (torch.arange(LENGTH) % 3 > 0).unsqueeze(0)
    case = Case(Layout.contiguous(LENGTH), strategy, key_mask=holes, sinks=True, grain=(2, False))
    with around_each_step() as hooks:
        hooks.action = disturbance(device, random.Random(RANK))
        check_wrapped(case, device, second_call)
    assert "Await" in hooks.seen


@on_gpu
@needs_ranks(4)
@pytest.mark.parametrize("causal", [False, True])
def test_a_ring_on_two_streams_leaves_no_large_block_to_the_side_stream(device, causal, monkeypatch):
    """A graph would keep such a block for every call that it captures."""
    monkeypatch.setattr(dense, "TWO_STREAM_WORK", 0)
    attention, layout = SPAttention(strategy="ring", causal=causal), Layout.zigzag(LENGTH)
    q, k, v, _ = (layout.shard(x).to(device) for x in draw((4, 2), 0))
    with forced_grain(4, True), around_each_step() as hooks:
        hooks.action = lambda: None
        out = attention(q, k, v, layout)
    owners = [
        segment["stream"]
        for segment in torch.cuda.memory_snapshot()
        if 0 <= out.data_ptr() - segment["address"] < segment["total_size"]
    ]
    assert ("Await" in hooks.seen) == (not causal or RANK in (0, SIZE - 1))  # the others' messages differ by stage
    assert owners == [torch.cuda.current_stream().cuda_stream]


@on_gpu
@needs_ranks(4)
def test_a_ring_holds_no_more_memory_when_the_host_runs_ahead(device):
    attention, layout = SPAttention(strategy="ring", check=False), Layout.contiguous(LENGTH)
    q, k, v, _ = (layout.shard(x).to(device) for x in draw((4, 2), 0))

    def peak(calls):
        gc.collect()
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        torch.cuda._sleep(200_000_000)  # cycles
        for _ in range(calls):
            attention(q, k, v, layout)
        return torch.cuda.memory_stats()["active_bytes.all.peak"]

    peak(1)
    assert peak(8) <= peak(1)


@on_gpu
@needs_ranks(2)
def test_a_plan_that_is_evicted_while_another_stream_runs_it_keeps_its_tables(device):
    attention, layout = SPAttention(strategy="ulysses", causal=True, deterministic=True), Layout.zigzag(LENGTH)
    q, k, v, _ = (layout.shard(x).to(device) for x in draw((4, 2), 0))
    forget_calls()
    expected = attention(q, k, v, layout, cu_seqlens=DOCUMENTS)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(200_000_000)  # cycles
        late = attention(q, k, v, layout, cu_seqlens=DOCUMENTS)
    forget_calls()
    gc.collect()
    litter = [torch.zeros(512, dtype=torch.uint8, device=device) for _ in range(1024)]  # over any freed table
    torch.cuda.synchronize()
    del litter
    assert torch.equal(late, expected)


@pytest.mark.parametrize("pipeline", [*PIPELINES, HYBRID])
def test_deterministic_calls_repeat_bit_for_bit(device, pipeline):
    length = 1024  # several tiles of keys, whose shares of dq an ordinary backward adds in any order
    attention = SPAttention(causal=True, deterministic=True, **pipeline.options)
    layout, whole = Layout.zigzag(length), draw(pipeline.heads, 0, length)
    documents = pipeline.documents and [*pipeline.documents, length]
    inputs = [layout.shard(x).to(device) for x in whole]
    with forced_grain(pipeline.heads_per_wave, True):
        first, *others = (out_and_gradients(attention, *inputs, layout, cu_seqlens=documents) for _ in range(4))
    for other in others:
        torch.testing.assert_close(other, first, rtol=0, atol=0)
    assert_attention(first, whole, layout, documents)


@contextmanager
def syncs_forbidden():
    before = torch.cuda.get_sync_debug_mode()
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(before)


@on_gpu
@needs_ranks(2)
@pytest.mark.parametrize("strategy", ["ulysses", "ring"])
@pytest.mark.parametrize("feature", ["dense", "documents", "key_mask"])
def test_a_warm_call_does_not_sync(device, strategy, feature):
    attention, layout = SPAttention(strategy=strategy, causal=feature != "key_mask"), Layout.zigzag(LENGTH)
    q, k, v, dout = (layout.shard(x).to(device) for x in draw((4, 2), 0))
    arguments = {
        "dense": {},
        "documents": {"cu_seqlens": torch.tensor(DOCUMENTS, dtype=torch.int32, device=device)},
        "key_mask": {"key_mask": (layout.positions() % 3 > 0).unsqueeze(0).to(device)},
    }[feature]

    def step():
        return attention(q, k, v, layout, **arguments), out_and_gradients(attention, q, k, v, dout, layout, **arguments)

    cold, _ = step()
    with syncs_forbidden():
        warm, _ = step()
        with pytest.raises(RuntimeError, match="synchroniz"):  # the mode does catch one
            warm[0, 0, 0, 0].item()
    assert torch.equal(warm, cold)
