"""Scores that are far from zero or not finite, under every strategy and in decoding."""

from contextlib import nullcontext

import pytest
import torch
from torch.nn.attention import SDPBackend

from sp_attn import Layout, RankMismatchError, ShardedKVCache, SPAttention
from tests import oracle
from tests.backends.test_switches import deterministic_algorithms, switched_off
from tests.distributed.harness import (
    DTYPE,
    HEAD_DIM,
    ON_GPU,
    RANK,
    SIZE,
    STRATEGIES,
    Case,
    assert_values,
    available_backends,
    check,
    counting_inputs,
    every_strategy,
    needs_ranks,
    several_ranks,
)

LOWEST = torch.finfo(DTYPE).min
# The others have the doctor's cases, and compile for minutes.
every_backend = pytest.mark.parametrize("backend", sorted(set(available_backends()) - {"flashinfer", "trtllm"}))
vanishing_or_nan = pytest.mark.parametrize(
    ("key", "expected"), [(-torch.inf, 1.0), (LOWEST, 1.0), (torch.nan, torch.nan), (torch.inf, torch.nan)]
)


@every_strategy
@pytest.mark.parametrize("level", [-180, 180])
@pytest.mark.parametrize("length", [192, 192 * SIZE], ids=["192 in all", "192 each"])
def test_scores_far_from_zero(device, strategy, level, length):
    check(Case(Layout.contiguous(length), strategy, heads=(4, 4), score_level=level), device)


@needs_ranks(2)
@pytest.mark.parametrize(("strategy", "length"), [("ulysses", 192), ("ring", 384), ("ring", 2176)])
def test_queries_that_point_away_from_all_keys(device, strategy, length):
    """At head dim 128, scores are near -180 and each block's keys end in half a tile."""
    q, k, v, dout = torch.randn(4, 1, length, 4, HEAD_DIM, generator=torch.Generator().manual_seed(0))
    q, k, v, dout = (x.to(device, DTYPE) for x in (4 + 0.1 * q, -4 + 0.1 * k, v, dout))
    layout = Layout.contiguous(length)
    leaves = [layout.shard(x).requires_grad_() for x in (q, k, v)]
    got = torch.autograd.grad(SPAttention(strategy=strategy)(*leaves, layout), leaves, layout.shard(dout))

    def gradients(attention, dtype):
        whole = [x.to(dtype, copy=True).requires_grad_() for x in (q, k, v)]
        out = attention(*whole, oracle.visibility(length, length).to(device))
        return [layout.shard(x).cpu() for x in torch.autograd.grad(out, whole, dout.to(dtype))]

    exact = gradients(lambda *arguments: oracle.plain_attention(*arguments)[0], torch.float64)
    for name, ours, right, fused in zip(("dq", "dk", "dv"), got, exact, gradients(oracle.sdpa, DTYPE), strict=True):
        oracle.assert_as_accurate(name, ours, right, fused - right, DTYPE, exact[2], 16 * HEAD_DIM**0.5)


def with_last_keys(device, key, each):
    """q = 2 and v = 1, with `each` tokens on a rank. The last rank's keys are all `key`."""
    k = torch.ones(1, each * SIZE, 4, HEAD_DIM, dtype=DTYPE, device=device)
    q, v = 2 * k, k.clone()
    k[:, -each:] = key
    return q, k, v


def assert_all(outputs, expected):
    got = torch.stack(outputs).float().cpu()
    torch.testing.assert_close(got, torch.full_like(got, expected), rtol=0, atol=oracle.epsilon(DTYPE), equal_nan=True)


@several_ranks
@every_backend
@vanishing_or_nan
@pytest.mark.parametrize("each", [1, 30])
def test_a_rank_whose_keys_are_not_finite(device, backend, key, expected, each):
    layout = Layout.contiguous(each * SIZE)
    shards = [layout.shard(x) for x in with_last_keys(device, key, each)]
    assert_all([SPAttention(backend=backend, **options)(*shards, layout) for options in [{}, *STRATEGIES]], expected)


def decoded(q, k, v, query, masked=False):
    """Two steps of decoding after a prefill."""
    layout, cache, attention = Layout.contiguous(q.shape[1]), ShardedKVCache(), SPAttention()
    key_mask = layout.shard(torch.arange(q.shape[1], device=q.device)[None] > 0) if masked else None
    attention(*map(layout.shard, (q, k, v)), layout, key_mask=key_mask, cache=cache)
    return [attention(query, k[:, :1], v[:, :1], Layout.replicated(1), cache=cache) for _ in range(2)]


@several_ranks
@vanishing_or_nan
@pytest.mark.parametrize("each", [1, 30])
def test_decoding_over_keys_that_are_not_finite(device, key, expected, each):
    q, k, v = with_last_keys(device, key, each)
    assert_all(decoded(q, k, v, q[:, :1]), expected)


@pytest.mark.parametrize("masked", [False, True], ids=["unmasked", "masked"])
@pytest.mark.parametrize(
    ("query", "key", "expected"),
    [(2, -torch.inf, 1.0), (2, torch.nan, torch.nan), (2, torch.inf, torch.nan), (torch.nan, 1, torch.nan)],
)
def test_decoding_over_enough_keys_for_a_kernel_to_split_them(device, query, key, expected, masked):
    q, k, v = with_last_keys(device, 1, 2048 if ON_GPU else 40)
    k[:, -1] = key
    assert_all(decoded(q, k, v, torch.full_like(q[:, :1], query), masked), expected)


@several_ranks
@every_strategy
def test_keys_whose_scores_overflow_downwards_get_no_gradient(device, strategy):
    layout = Layout.contiguous(3 * SIZE)
    leaves = [layout.shard(x).requires_grad_() for x in with_last_keys(device, LOWEST, 3)]
    out = SPAttention(**strategy)(*leaves, layout)
    dq, dk, dv = torch.autograd.grad(out, leaves, torch.ones_like(out))
    assert dq.abs().max() < 1e-3 and dk.abs().max() < 1e-3  # all values are equal, so no score matters
    assert_values(dv, 0 if RANK == SIZE - 1 else SIZE / (SIZE - 1))


@several_ranks
@pytest.mark.parametrize("name", ["use_deterministic_algorithms", "enable_flash_sdp"])
def test_a_switch_that_differs_between_ranks_is_named(device, name):
    inputs = [x.requires_grad_() for x in counting_inputs(2, device)]
    attention, layout = SPAttention(), Layout.contiguous(2 * SIZE)
    attention(*inputs, layout)
    switch = deterministic_algorithms() if "determ" in name else switched_off(SDPBackend.FLASH_ATTENTION)
    with switch if RANK == 0 else nullcontext(), pytest.raises(RankMismatchError, match=name):
        attention(*inputs, layout)
    assert_values(attention(*inputs, layout).detach(), 0.5)
