"""`Mask`, against float64."""

import random

import pytest
import torch

from examples import streaming_video as video
from sp_attn import Layout, Mask, RankMismatchError, ShardedKVCache, SPAttention, UnsupportedError
from tests import oracle
from tests.distributed.harness import (
    DTYPE,
    HEAD_DIM,
    ON_GPU,
    RANK,
    SIZE,
    STRATEGIES,
    Case,
    assert_values,
    check,
    counted_bytes,
    counting_inputs,
    every_strategy,
    several_ranks,
)
from tests.random_cases import HEAD_COUNTS, cuts, random_layout, random_window
from tests.random_masks import KINDS, USES, of_causal_blocks, random_mask, use


@pytest.mark.parametrize("seed", range(80))
def test_random_masks(device, seed):
    rng, kind = random.Random(seed), KINDS[seed % len(KINDS)]
    length = rng.choice([1, rng.randint(2, 60), rng.randint(60, 400), rng.randint(60, 400)])
    is_cross = kind != "block_causal" and rng.random() < 0.25
    keys = rng.randint(1, 300) if is_cross else length
    mask = random_mask(rng, kind, length, keys)
    documents = cuts(rng, length, 3) if not is_cross and rng.random() < 0.2 else None
    options = {**rng.choice(STRATEGIES), "causal": rng.random() < 0.3}
    if rng.random() < 0.2:
        options["window_size"] = random_window(rng, length)
    if not ON_GPU and rng.random() < 0.2:
        options["backend"] = "reference"
    generator = torch.Generator().manual_seed(seed)
    case = Case(
        Layout.balanced(mask[0]) if rng.random() < 0.25 else random_layout(rng, length, SIZE),
        options,
        kv_layout=random_layout(rng, keys, SIZE) if is_cross else None,
        heads=rng.choice(HEAD_COUNTS),
        batch=2,
        documents=documents,
        key_mask=torch.rand(2, keys, generator=generator) < 0.8 if rng.random() < 0.2 else None,
        mask=mask,
        sinks=rng.random() < 0.2,
        grain=(1, False) if rng.random() < 0.2 and options["strategy"] != "auto" else None,
    )
    check(case, device, seed)


@every_strategy
@pytest.mark.parametrize("name", USES)
def test_the_masks_of_real_models(device, strategy, name):
    mask = use(name, 23)
    check(Case(Layout.balanced(mask[0]), strategy, mask=mask), device)


@pytest.mark.parametrize("name", USES)
def test_a_balanced_layout_evens_out_the_visible_pairs(device, name):
    mask, visible = use(name, 256)
    layout = Layout.balanced(mask)
    assert visible[layout.positions()].sum() <= 1.1 * visible.sum() / SIZE
    assert len(layout.positions()) <= 1.1 * mask.q_len / SIZE


@several_ranks
@pytest.mark.parametrize("strategy", ["ring", "gather"])
def test_keys_that_no_query_of_a_rank_sees_are_not_sent(device, strategy):
    layout = Layout.contiguous(64 * SIZE)
    shards = [layout.shard(x) for x in counting_inputs(layout.seq_len, device)]
    with counted_bytes() as counted:
        SPAttention(strategy=strategy)(*shards, layout, mask=Mask.block_causal(layout.seq_len, 32, window=0))
    assert counted["sent"] == 0


def mean_of_visible_positions(visible):
    """What `counting_inputs` give, [queries, 1, 1]."""
    return ((visible * torch.arange(visible.shape[1])).sum(1) / visible.sum(1).clamp(min=1))[:, None, None]


@pytest.mark.parametrize("rolls", [False, True])
@pytest.mark.parametrize("step", [1, 8])
def test_with_a_cache_a_square_mask_gives_the_newest_rows(device, rolls, step):
    mask, visible = of_causal_blocks(48, step, window=2, sink=8)
    cache = ShardedKVCache(keep_last=2 * step, keep_first=8) if rolls else ShardedKVCache()
    whole, layout = counting_inputs(48, device), Layout.contiguous(step)
    outputs = []
    with torch.no_grad():
        for start in range(0, 48, step):
            shards = [layout.shard(x[:, start : start + step]) for x in whole]
            outputs.append(layout.gather(SPAttention()(*shards, layout, mask=mask, cache=cache)))
    assert_values(torch.cat(outputs, 1), mean_of_visible_positions(visible))


def test_a_mask_that_shows_freed_tokens_is_refused(device):
    cache, layout = ShardedKVCache(keep_last=8), Layout.contiguous(16)
    shards = [layout.shard(x) for x in counting_inputs(16, device)]
    with torch.no_grad():
        SPAttention()(*shards, layout, mask=Mask.block_causal(32, 16), cache=cache)
        with pytest.raises((UnsupportedError, ValueError), match="freed"):
            SPAttention()(*shards, layout, mask=Mask.block_causal(32, 16), cache=cache)


def test_a_compiled_call_follows_the_mask_that_it_is_given(device):
    layout, attn, rng = Layout.zigzag(90), SPAttention(), random.Random(3)
    compiled = torch.compile(lambda *qkv, mask: attn(*qkv, layout, mask=mask), backend="aot_eager", fullgraph=True)
    whole = torch.randn(3, 1, 90, 2, HEAD_DIM, generator=torch.Generator().manual_seed(0)).to(device, DTYPE)
    results = []
    for kind in (*KINDS, "dense"):
        mask, visible = random_mask(rng, kind, 90, 90)
        q, k, v = (layout.shard(x).requires_grad_() for x in whole)
        out = compiled(q, k, v, mask=mask)
        results.append((visible, layout.gather(out.detach()), layout.gather(torch.autograd.grad(out.sum(), v)[0])))
    for visible, out, dv in results:
        q, k, v = (x.cpu().double().requires_grad_() for x in whole)
        exact = oracle.plain_attention(q, k, v, visible)[0]
        slack = 8 * max(torch.finfo(DTYPE).eps, 1e-6)
        for got, expected in ((out, exact), (dv, torch.autograd.grad(exact.sum(), v)[0])):
            torch.testing.assert_close(got.cpu().double(), expected, rtol=slack, atol=slack)


@several_ranks
@pytest.mark.parametrize("difference", ["no mask", "a block", "one pair"])
def test_ranks_with_different_masks_all_raise(device, difference):
    layout = Layout.zigzag(40)
    scattered = torch.rand(40, 40, generator=torch.Generator().manual_seed(0)) < 0.5
    scattered[20, 21] = RANK == 0
    mask = {
        "no mask": Mask.block_causal(40, 4) if RANK else None,
        "a block": Mask.block_causal(40, 4 if RANK else 5),
        "one pair": Mask.from_dense(scattered),
    }[difference]
    with pytest.raises(RankMismatchError, match="mask"):
        SPAttention()(*map(layout.shard, counting_inputs(40, device)), layout, mask=mask)


def test_the_streaming_example_paints_what_attention_over_all_frames_does(device):
    torch.manual_seed(0)
    blocks, noise = [video.Block(), video.Block()], torch.randn(video.FRAMES, 1, video.TOKENS, video.WIDTH)
    frames, cached = zip(*video.stream([block.to(device) for block in blocks], noise.to(device)), strict=True)

    @torch.no_grad()
    def newest_frame(x):
        _, visible = of_causal_blocks(x.shape[1], video.TOKENS, video.WINDOW, sink=video.TOKENS)
        for block in blocks:
            qkv = block.cpu().to_qkv(block.norm(x)).unflatten(2, (3, video.HEADS, -1)).unbind(2)
            x = x + block.to_out(oracle.plain_attention(*qkv, visible)[0].flatten(2))
        return x[:, -video.TOKENS :]

    expected = []
    for x in noise:
        for _ in range(video.PASSES):
            x = x - newest_frame(torch.cat([*expected, x], 1)) / video.PASSES
        expected.append(x)
    torch.testing.assert_close([frame.cpu() for frame in frames], expected, rtol=0, atol=1e-5)
    assert max(cached[-3:]) <= max(cached[:-3])
