"""Small inputs for faults that other sequence-parallel libraries have had. Right values are by arithmetic."""

import math
import re
import sys
from functools import partial

import pytest
import torch

from sp_attn import Layout, Link, Links, SPAttention, UnsupportedError
from tests import oracle
from tests.distributed.harness import (
    DTYPE,
    HEAD_DIM,
    ON_GPU,
    RANK,
    SIZE,
    Case,
    assert_values,
    available_backends,
    check,
    counted_bytes,
    counting_inputs,
    every_strategy,
    needs_ranks,
)
from tests.distributed.wrapping import assert_attention, draw, out_and_gradients

pytestmark = needs_ranks(1, 2, 4, 8)


def attend(layout, inputs, options, kv_layout=None, **call):
    """The whole (out, lse), through the public shard and gather."""
    q, k, v = inputs
    keys = kv_layout or layout
    shards = layout.shard(q), keys.shard(k), keys.shard(v)
    out, lse = SPAttention(**options)(*shards, layout, kv_layout=kv_layout, return_lse=True, **call)
    return layout.gather(out), layout.gather(lse, dim=2)


def per_row(values):
    return torch.as_tensor(values, dtype=torch.float64)[:, None, None]


@every_strategy
def test_a_length_that_does_not_divide_attends_no_padding(device, strategy):
    out, _ = attend(Layout.contiguous(10), counting_inputs(10, device), strategy)
    assert out.shape[1] == 10
    assert_values(out, 4.5)


@every_strategy
def test_uneven_documents_under_zigzag(device, strategy):
    check(Case(Layout.zigzag(17), {"causal": True, **strategy}, documents=[0, 9, 17]), device)


@every_strategy
def test_what_padding_holds_changes_no_real_token(device, strategy):
    """Ten tokens padded to twelve, the pads being a document of their own."""
    layout, results = Layout.contiguous(12), []
    for fill in (0, 1e4):
        whole = torch.randn(4, 1, 12, 4, HEAD_DIM, generator=torch.Generator().manual_seed(0)).to(device, DTYPE)
        whole[:, :, 10:] = fill
        *inputs, dout = (layout.shard(x).requires_grad_() for x in whole)
        out = SPAttention(deterministic=True, **strategy)(*inputs, layout, cu_seqlens=[0, 10, 12])
        results.append(torch.stack([out, *torch.autograd.grad(out, inputs, dout)])[:, :, layout.positions() < 10])
    assert torch.equal(*results)


@pytest.mark.skipif(not ON_GPU or SIZE > 2, reason="needs 4.3 GB of GPU memory for each rank")
@pytest.mark.parametrize("strategy", ["ulysses", "ring"])
@pytest.mark.parametrize("wide", ["q", "k", "v", "dout"])
def test_rows_beyond_32_bit_offsets(device, strategy, wide):
    """One tensor is a view with a row stride of 32,768; its last document must equal float64's on it alone."""
    rows = 65_600
    generator = torch.Generator(device).manual_seed(0)
    tensors = {
        name: torch.randn(1, rows, 1, HEAD_DIM, generator=generator, device=device, dtype=DTYPE)
        for name in ("q", "k", "v", "dout")
    }
    view = torch.zeros(1, rows, 1, 32_768, dtype=DTYPE, device=device)[..., :HEAD_DIM]
    tensors[wide] = view.copy_(tensors[wide])

    def last_document(attention, tensors):
        *inputs, dout = (x.detach().requires_grad_() for x in tensors)
        out = attention(*inputs)
        return [x[:, -64:].detach().cpu().double() for x in (out, *torch.autograd.grad(out, inputs, dout))]

    attention = partial(SPAttention(strategy=strategy), cu_seqlens=range(0, SIZE * rows + 1, 64))
    got = last_document(attention, tensors.values())
    alone, visible = [x[:, -64:].contiguous() for x in tensors.values()], torch.tensor(True, device=device)
    exact = last_document(lambda *qkv: oracle.plain_attention(*qkv, visible)[0], [x.double() for x in alone])
    fused = last_document(partial(oracle.sdpa, visible=visible), alone)
    for index, name in enumerate(("out", "dq", "dk", "dv")):
        oracle.assert_as_accurate(name, got[index], exact[index], fused[index] - exact[index], DTYPE, exact[index])


@pytest.mark.parametrize("backend", available_backends())
def test_each_backend_aligns_causality_and_reports_one_lse_per_query(device, backend):
    options = {"backend": backend, "strategy": "ring"}
    causal, _ = attend(Layout.contiguous(8), counting_inputs(8, device), {"causal": True, **options})
    spread, _ = attend(Layout.contiguous(8), counting_inputs(8, device), options | {"strategy": "ulysses"})
    uneven = Layout.from_lengths([16, 33, *[0] * (SIZE - 2)] if SIZE > 1 else [49])
    _, lse = attend(uneven, counting_inputs(49, device), options)
    assert_values(causal, per_row(torch.arange(8) / 2))
    assert_values(spread, 3.5)
    assert lse.shape == (1, 4, 49)
    assert_values(lse, math.log(49))


@every_strategy
def test_documents_and_windows_are_not_ignored(device, strategy):
    options = {"causal": True, **strategy}
    packed, _ = attend(Layout.contiguous(8), counting_inputs(8, device), options, cu_seqlens=[0, 3, 8])
    windowed, _ = attend(Layout.contiguous(16), counting_inputs(16, device), {"window_size": (3, 0), **options})
    assert_values(packed, per_row([0, 0.5, 1, 3, 3.5, 4, 4.5, 5]))
    assert_values(windowed[:, 15], 13.5)


@every_strategy
def test_streams_sharded_separately_keep_their_order(device, strategy):
    layout = Layout.concat(Layout.contiguous(8), Layout.contiguous(8))
    out, _ = attend(layout, counting_inputs(16, device), {"causal": True, **strategy})
    run = torch.arange(8).tensor_split(SIZE)[RANK]
    assert layout.positions().tolist() == [*run.tolist(), *(run + 8).tolist()]
    assert_values(out, per_row(torch.arange(16) / 2))


@needs_ranks(2)
@every_strategy
def test_rotary_positions_of_streams_sharded_separately(device, strategy):
    def rotated(x, positions):
        angles = positions[:, None, None] * 100 ** -torch.linspace(0, 1, HEAD_DIM // 2)
        pairs = torch.view_as_complex(x.float().unflatten(3, (-1, 2)))
        return torch.view_as_real(pairs * torch.polar(torch.ones(()), angles)).flatten(3).to(DTYPE)

    layout, (q, k, v, dout) = Layout.concat(Layout.contiguous(8), Layout.contiguous(8)), draw((4, 4), 0, length=16)
    shards = [*(rotated(layout.shard(x), layout.positions()) for x in (q, k)), layout.shard(v), layout.shard(dout)]
    got = out_and_gradients(SPAttention(causal=True, **strategy), *(x.to(device) for x in shards), layout)
    assert_attention(got, [rotated(q, torch.arange(16)), rotated(k, torch.arange(16)), v, dout], layout)


@needs_ranks(2)
def test_a_ring_needs_no_model_library(device, monkeypatch):
    for name in [name for name in sys.modules if name.startswith(("transformers.", "diffusers."))]:
        monkeypatch.delitem(sys.modules, name)
    for name in ("transformers", "diffusers"):
        monkeypatch.setitem(sys.modules, name, None)  # importing it now fails
    assert_values(attend(Layout.contiguous(8), counting_inputs(8, device), {"strategy": "ring"})[0], 3.5)


@every_strategy
def test_causal_then_full_then_causal_under_zigzag(device, strategy):
    inputs = counting_inputs(16, device)
    outs = [attend(Layout.zigzag(16), inputs, {"causal": causal, **strategy})[0] for causal in (True, False, True)]
    for out, expected in zip(outs, (per_row(torch.arange(16) / 2), 7.5, per_row(torch.arange(16) / 2)), strict=True):
        assert_values(out, expected)


@pytest.mark.parametrize("backend", available_backends())
def test_unequal_blocks_merge_in_the_natural_base(device, backend):
    q, k, v = counting_inputs(8, device)
    layout = Layout.from_lengths([6, 2, *[0] * (SIZE - 2)] if SIZE > 1 else [8])
    out, _ = attend(layout, (q, k, (v >= 6).to(DTYPE)), {"backend": backend, "strategy": "ring"})
    assert_values(out, 0.25)


@every_strategy
@pytest.mark.parametrize("causal", [False, True], ids=["full", "causal"])
def test_a_sample_with_no_keys_and_ranks_with_none(device, strategy, causal):
    layout = Layout.contiguous(8)
    inputs = [x.requires_grad_() for x in counting_inputs(8, device, batch=2)]
    mask = torch.arange(8, device=device) < torch.tensor([[4], [0]], device=device)
    out, lse = attend(layout, inputs, {"causal": causal, **strategy}, key_mask=layout.shard(mask))
    out.sum().backward()
    assert_values(out[0, 3:], 1.5)
    assert not out[1].any() and lse[1].isneginf().all()
    for x in inputs:
        assert x.grad.isfinite().all() and not x.grad[1].any()


@every_strategy
@pytest.mark.parametrize("text_first", [False, True])
def test_a_replicated_token_counts_once(device, strategy, text_first):
    segments = [Layout.contiguous(4), Layout.replicated(1)]
    layout = Layout.concat(*segments[:: -1 if text_first else 1])
    q, k, v = counting_inputs(5, device)
    out, _ = attend(layout, (q, k, (v == (0 if text_first else 4)).to(DTYPE)), strategy)
    assert_values(out, 0.2)


@every_strategy
def test_replicated_keys_count_once_and_never_travel(device, strategy):
    layout, text = Layout.contiguous(8), Layout.replicated(5)
    q, k, v = counting_inputs(8, device, heads=(8, 8), keys=5)
    with counted_bytes() as moved:
        out, lse = SPAttention(**strategy)(layout.shard(q), k, v, layout, kv_layout=text, return_lse=True)
    assert_values(out, 2.0)
    assert_values(lse, math.log(5))
    team = strategy.get("ulysses_degree", SIZE if strategy["strategy"] == "ulysses" else 1)
    q_out_and_lse = out.numel() * 2 * DTYPE.itemsize + lse.numel() * 4
    assert moved["sent"] == q_out_and_lse * (team - 1) // team


@every_strategy
def test_more_ranks_than_kv_heads(device, strategy):
    q, k, _ = counting_inputs(8, device, heads=(12, 2))
    out, _ = attend(Layout.contiguous(8), (q, k, k * torch.arange(2, device=device)[:, None]), strategy)
    assert_values(out, (torch.arange(12) // 6)[:, None])


@every_strategy
def test_a_mask_per_head(device, strategy):
    layout = Layout.contiguous(8)
    mask = torch.ones(1, 4, 8, dtype=torch.bool, device=device).tril()
    out, _ = attend(layout, counting_inputs(8, device), strategy, key_mask=layout.shard(mask, dim=2))
    assert_values(out, torch.arange(4)[:, None] / 2)


@every_strategy
def test_batches_and_heads_are_not_scrambled(device, strategy):
    q, k, v = counting_inputs(8, device, batch=2)
    label = 64 * torch.arange(2)[:, None, None, None] + 10 * torch.arange(4)[:, None]
    out, _ = attend(Layout.contiguous(8), (q, k, v + label.to(device)), strategy)
    assert_values(out, label + 3.5)


# With q = 0, the cases above cannot see a fault in q, k or the scale.
RANDOM_INPUTS = {
    "a length that does not divide": lambda: Case(Layout.contiguous(10), batch=2),
    "a window": lambda: Case(Layout.contiguous(16), {"causal": True, "window_size": (3, 0)}),
    "unequal blocks": lambda: Case(Layout.from_lengths([16, 33, 0, 0])),
    "a sample with no keys": lambda: Case(
        Layout.contiguous(8), batch=2, key_mask=torch.arange(8) < torch.tensor([[4], [0]])
    ),
    "a replicated token": lambda: Case(Layout.concat(Layout.contiguous(4), Layout.replicated(1))),
    "replicated keys": lambda: Case(Layout.contiguous(8), kv_layout=Layout.replicated(5)),
    "more ranks than kv heads": lambda: Case(Layout.contiguous(8), heads=(12, 2)),
    "a mask per head": lambda: Case(Layout.contiguous(8), heads=(4, 4), key_mask=torch.ones(1, 4, 8).tril().bool()),
}


@needs_ranks(4)
@pytest.mark.parametrize("name", RANDOM_INPUTS)
def test_the_same_with_random_inputs(device, name):
    """Under a hybrid, which has both a head exchange and a ring."""
    case = RANDOM_INPUTS[name]()
    case.options |= {"strategy": "hybrid", "ulysses_degree": 2}
    check(case, device)


@needs_ranks(8)
@pytest.mark.parametrize("length", [4096, 65_536])
def test_explain_tells_exchanges_from_attention_on_slow_links(device, length):
    q = torch.zeros(1, 1, 24, 128, dtype=torch.bfloat16, device=device).expand(1, length // SIZE, 24, 128)
    slow = Link(latency=1e-5, bandwidth=1e7)
    plan = SPAttention(strategy="ulysses", links=Links(slow, slow)).explain(q, q, q, Layout.contiguous(length))
    total, attention = map(float, re.search(r"predicted +(\S+) ms, of which (\S+) ms is attention", str(plan)).groups())
    assert plan.bytes_sent == 4 * q.numel() * 2 * 7 // 8  # q, k, v and the output, less this rank's own heads
    assert 0 < attention < total
    assert total >= plan.bytes_sent / slow.bandwidth * 1e3
    assert all(f"\n  {other}" in str(plan) for other in ("ring", "hybrid (ulysses_degree=2)"))


def test_ulysses_keeps_the_order_of_keys_bit_for_bit(device):
    """Against the same kernel on one rank: the point is that sharding changes nothing, not that it is right."""
    alone = torch.distributed.new_subgroups(1)[0]
    layout = Layout.concat(Layout.contiguous(1024), Layout.replicated(32))
    inputs = torch.randn(3, 1, 1056, SIZE, HEAD_DIM, generator=torch.Generator().manual_seed(0)).bfloat16().to(device)
    out, _ = attend(layout, inputs, {"strategy": "ulysses"})
    with counted_bytes() as moved:
        whole = SPAttention(alone)(*inputs)
    assert moved["calls"] == 0
    assert torch.equal(out, whole)


@every_strategy
@pytest.mark.parametrize("causal", [False, True], ids=["full", "causal"])
def test_padded_text_before_an_image(device, strategy, causal):
    layout = Layout.concat(Layout.replicated(8), Layout.contiguous(37))
    mask = torch.ones(2, 45, dtype=torch.bool)
    mask[0, 2:8] = mask[1, 6:8] = False
    check(Case(layout, {"causal": causal, **strategy}, batch=2, key_mask=mask), device)


@every_strategy
def test_a_narrower_value_head(device, strategy):
    check(Case(Layout.zigzag(8 * SIZE), {"causal": True, **strategy}, dims=(192, 128)), device)


@needs_ranks(8)
def test_a_window_moves_only_the_keys_it_reaches(device):
    heads, dim = (4, 1), HEAD_DIM if ON_GPU else 1
    layout = Layout.contiguous(131_072)
    q, k = (torch.zeros(1, 16_384, count, dim, dtype=DTYPE, device=device) for count in (heads if ON_GPU else (1, 1)))
    attention = SPAttention(strategy="ring", causal=True, window_size=(4096, 0))
    with counted_bytes() as moved:
        _, lse = attention(q, k, k, layout, return_lse=True)
    assert moved["received"] == (4096 * 2 * dim * DTYPE.itemsize if RANK else 0)
    assert moved["received"] == attention.explain(q, k, k, layout).bytes_received
    assert_values(lse, (layout.positions().clamp(max=4096) + 1).double().log())


def test_short_documents_in_a_balanced_layout_never_travel(device):
    boundaries = list(range(0, 40 * SIZE + 1, 5))
    layout = Layout.balanced(boundaries)
    q, k, v = counting_inputs(5, device)
    q, k, v = (layout.shard(x.repeat(1, 8 * SIZE, 1, 1)) for x in (q, k, v))
    with counted_bytes() as moved:
        out = SPAttention(causal=True)(q, k, v, layout, cu_seqlens=boundaries)
    assert moved["calls"] == 0
    assert_values(out, per_row(layout.positions() % 5 / 2))


def test_backpropagating_through_the_lse_raises(device):
    q, k, v = (x.requires_grad_() for x in counting_inputs(2, device))
    out, lse = SPAttention()(q, k, v, return_lse=True)
    with pytest.raises(UnsupportedError, match="LSE"):
        (out.sum() + lse.sum()).backward()
