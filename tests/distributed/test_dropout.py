"""Dropout. A call with equal scores and one-hot values shows which weights it keeps."""

import random
from contextlib import nullcontext

import pytest
import torch
import torch.distributed as dist
from torch.utils.checkpoint import checkpoint

from sp_attn import Layout, ShardedKVCache, SPAttention, UnsupportedError
from tests import oracle
from tests.distributed.harness import DTYPE, RANK, available_backends, every_strategy, forced_grain
from tests.random_masks import random_mask

P, TOKENS, BATCH, HEADS, KV_HEADS = 0.3, 64, 2, 6, 2  # the head dim is TOKENS too


@pytest.fixture(scope="module")
def alone():
    return dist.new_subgroups(1)[0]


def weights_with_equal_scores(group, device, seed=0, **options):
    """[batch, heads, queries, keys], from one device."""
    q = torch.zeros(BATCH, TOKENS, HEADS, TOKENS, dtype=DTYPE, device=device)
    v = torch.eye(TOKENS).to(q)[None, :, None].expand(BATCH, -1, KV_HEADS, -1)
    torch.manual_seed(seed)
    return SPAttention(group, dropout_p=P, **options)(q, v, v).transpose(1, 2).cpu().double()


def draw(device):
    generator = torch.Generator().manual_seed(1)
    shapes = [(BATCH, TOKENS, heads, TOKENS) for heads in (HEADS, KV_HEADS, KV_HEADS, HEADS)]
    return [torch.randn(shape, generator=generator).to(device, DTYPE) for shape in shapes]


def test_the_kept_share_and_its_scale(device, alone):
    weights = weights_with_equal_scores(alone, device)
    kept = (weights > 0).double()
    torch.testing.assert_close(weights, kept / TOKENS / (1 - P), rtol=max(torch.finfo(DTYPE).eps, 1e-6), atol=0)
    deviations = (kept - (1 - P)) / (P * (1 - P)) ** 0.5
    limit = 4.5 / deviations.numel() ** 0.5
    assert abs(deviations.mean()) < limit
    another_seed = ((weights_with_equal_scores(alone, device, seed=1) > 0).double() - (1 - P)) / (P * (1 - P)) ** 0.5
    for neighbours in (*(deviations.roll(1, dim) for dim in range(4)), another_seed):
        assert abs((deviations * neighbours).mean()) < 1.5 * limit  # a batch of two counts each pair twice


def assert_matches_one_device(device, alone, options, visible, grain=None, wrap=lambda call: call, **arguments):
    layout, (*whole, dout) = Layout.zigzag(TOKENS), draw(device)
    attn, shards = SPAttention(dropout_p=P, **options), [layout.shard(x).requires_grad_() for x in whole]
    torch.manual_seed(0)
    with forced_grain(*grain) if grain else nullcontext():
        out = wrap(lambda *qkv: attn(*qkv, layout, **arguments))(*shards)
    got = [layout.gather(x) for x in (out.detach(), *torch.autograd.grad(out, shards, layout.shard(dout)))]

    kept = weights_with_equal_scores(alone, device) > 0
    leaves = [x.cpu().double().requires_grad_() for x in whole]
    q, k, v = (x.repeat_interleave(HEADS // x.shape[2], 2).transpose(1, 2) for x in leaves)
    weights = (q @ k.mT / TOKENS**0.5).masked_fill(~visible, -1e9).softmax(3) * visible
    exact = (weights * kept / (1 - P) @ v).transpose(1, 2)
    slack = 8 * max(torch.finfo(DTYPE).eps, 1e-6)
    for x, expected in zip(got, (exact, *torch.autograd.grad(exact, leaves, dout.cpu().double())), strict=True):
        torch.testing.assert_close(x.cpu().double(), expected, rtol=slack, atol=slack)


@every_strategy
@pytest.mark.parametrize("grain", [None, (1, False)], ids=["one wave", "a wave a head"])
@pytest.mark.parametrize("causal", [False, True])
def test_equal_seeds_give_one_devices_result_and_gradients(device, alone, strategy, causal, grain):
    grain = None if strategy["strategy"] == "auto" else grain
    visible = oracle.visibility(TOKENS, TOKENS, causal)
    assert_matches_one_device(device, alone, {**strategy, "causal": causal}, visible, grain)


@pytest.mark.parametrize("backend", [name for name in available_backends() if name in ("reference", "triton")])
@pytest.mark.parametrize("kind", ["slices", "function"])
def test_under_a_mask(device, alone, backend, kind):
    mask, visible = random_mask(random.Random(5), kind, TOKENS, TOKENS)
    assert_matches_one_device(device, alone, {"backend": backend}, visible, mask=mask)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda call: lambda *qkv: checkpoint(call, *qkv, use_reentrant=False),
        lambda call: torch.compile(call, backend="aot_eager", fullgraph=True),
    ],
    ids=["checkpointed", "compiled"],
)
def test_a_recomputed_or_compiled_call_drops_the_same_weights(device, alone, wrap):
    assert_matches_one_device(device, alone, {}, oracle.visibility(TOKENS, TOKENS, False), wrap=wrap)


@every_strategy
def test_with_a_seed_for_each_rank_the_backward_drops_what_the_forward_did(device, strategy):
    """The output is linear in v, so <out, dout> = <v, dv> only if both passes keep the same weights."""
    layout = Layout.zigzag(TOKENS)
    q, k, v, _ = map(layout.shard, draw(device))
    torch.manual_seed(RANK)
    out = SPAttention(dropout_p=P, causal=True, **strategy)(q, k, v.requires_grad_(), layout)
    (dv,) = torch.autograd.grad(out, v, out.detach())
    products = [layout.gather(a.detach().float() * b.detach()).sum().item() for a, b in ((out, out), (v, dv))]
    assert products[0] == pytest.approx(products[1], rel=max(torch.finfo(DTYPE).eps, 1e-5))


def test_evaluation_drops_nothing_and_may_use_a_cache(device):
    layout, attn = Layout.zigzag(TOKENS), SPAttention(dropout_p=P)
    shards = [layout.shard(x) for x in draw(device)[:3]]
    with pytest.raises(UnsupportedError, match=r"Call eval\(\)"):
        attn(*shards, layout, cache=ShardedKVCache())
    attn.eval()(*shards, layout, cache=ShardedKVCache())
    assert torch.equal(attn(*shards, layout), SPAttention()(*shards, layout))
