"""A `ShardedKVCache` with `capacity` or `keep_last` gives the results of one that keeps all, or refuses."""

import copy
import random
from itertools import product

import pytest
import torch

from sp_attn import Layout, RankMismatchError, ShardedKVCache, SPAttention, UnsupportedError
from tests import graphs
from tests.distributed.harness import DTYPE, HEAD_DIM, ON_GPU, RANK, SIZE, counted_bytes, needs_ranks, several_ranks
from tests.distributed.test_cache import HEADS, KV_HEADS, Conversation
from tests.distributed.test_stored_cache import loaded, saved

pytestmark = needs_ranks(1, 2, 3, 4)

# The cache's arguments, and the module's. `keep_last` is the window, and the 4 tokens that may be cropped.
CACHES = {
    "capacity": ({"capacity": 200}, {"sinks": True, "softcap": 3.0}),
    "capacity, not causal": ({"capacity": 200}, {"causal": False, "window_size": (20, 1)}),
    "keep_last": ({"keep_last": 13}, {"window_size": (9, 0)}),
    "keep_last and keep_first": ({"keep_last": 13, "keep_first": 3}, {"window_size": (9, 0), "strategy": "ring"}),
    "all three": ({"capacity": 16, "keep_last": 13, "keep_first": 3}, {"window_size": (9, 0)}),
}


def conversation(device, name):
    arguments, options = CACHES[name]
    talk = Conversation(device, **options)
    talk.cache = ShardedKVCache(**arguments)
    return talk


def ones(device, tokens=1, batch=1):
    return (torch.ones(batch, tokens, 1, HEAD_DIM, dtype=DTYPE, device=device),) * 3


@pytest.mark.parametrize("name", CACHES)
def test_random_conversations(device, name):
    rng, talk = random.Random(name), conversation(device, name)
    for step in range(20):
        is_chunk = step % 5 == len(name) % 2  # so that some begin with a prefill, and some with a step
        tokens = rng.choice([7, 35] if is_chunk else [1, 1, 2, 5])
        layout = rng.choice([Layout.zigzag, Layout.contiguous, Layout.replicated]) if is_chunk else Layout.replicated
        masked = step in (7, 10, 11)
        talk.say(layout(tokens), torch.rand(len(talk.k), tokens, generator=talk.generator) < 0.6 if masked else None)
        if step in (4, 12):
            talk.crop(talk.cache.seq_len - rng.randint(1, 4))
        if step in (6, 13):
            talk.reorder([1, 1, 0])
        if step in (9, 17):
            talk.cache = loaded(saved(talk.cache))
        if step == 14:
            with torch.inference_mode():
                talk.cache = copy.deepcopy(talk.cache)
    talk.verify()


def test_a_step_is_one_exchange_in_place_and_reads_nothing_on_the_host(device):
    talk, layout = conversation(device, "capacity"), Layout.replicated(1)
    talk.say(Layout.zigzag(40))
    talk.say(layout)
    home, reserved = talk.cache._contents.k.data_ptr(), talk.cache.nbytes
    one = [talk.draw(2, 1, heads).to(device) for heads in (HEADS, KV_HEADS, KV_HEADS)]
    plan = talk.attention.explain(*one, layout, cache=talk.cache)
    with counted_bytes() as moved, graphs.no_host_reads():
        talk.attention(*one, layout, cache=talk.cache)
    assert (moved["calls"], moved["sent"]) == (SIZE > 1, (SIZE - 1) * 2 * HEADS * (HEAD_DIM + 1) * 4)
    assert (plan.strategy, plan.backend) == ("decode", "triton" if ON_GPU else "reference")
    assert plan.bytes_sent == moved["sent"] and "length on the device" in str(plan)
    assert (talk.cache._contents.k.data_ptr(), talk.cache.nbytes, talk.cache.seq_len) == (home, reserved, 42)
    share = 2 * 200 * KV_HEADS * 2 * HEAD_DIM * DTYPE.itemsize / SIZE
    assert 0.9 * share <= reserved <= 1.1 * share


@pytest.mark.parametrize("name", ["capacity", "all three"])
def test_one_graph_replays_every_step(device, name):
    talk, layout = conversation(device, name), Layout.replicated(2)
    talk.say(Layout.zigzag(9))
    talk.say(layout, torch.ones(2, 2, dtype=torch.bool))
    eager, sinks = talk.attention, None if talk.sinks is None else talk.sinks.to(device)
    inputs = [talk.draw(2, 2, heads).to(device) for heads in (HEADS, KV_HEADS, KV_HEADS)]
    visible = torch.ones(2, 2, dtype=torch.bool, device=device)
    with graphs.available():
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            results = eager(*inputs, layout, key_mask=visible, sinks=sinks, cache=talk.cache, return_lse=True)
        assert talk.cache.seq_len == 11

        def replayed(q, k, v, _layout, key_mask, **_):
            for held, new in zip((*inputs, visible), (q, k, v, key_mask), strict=True):
                held.copy_(new)
            graph.replay()
            return [x.clone() for x in results]

        for step in range(30):
            talk.attention = eager if step == 20 else replayed
            talk.say(layout, torch.rand(2, 2, generator=talk.generator) < 0.8)
            if step == 8:
                talk.crop(talk.cache.seq_len - 3)
                talk.reorder([1, 0])
            if step == 25:
                talk.crop(0)
    with pytest.raises(UnsupportedError, match="captured with this cache's batch of 2"):
        talk.cache.reorder([0])
    talk.verify()


def test_a_replay_past_the_capacity_gives_nan_and_appends_nothing(device):
    attention, cache, layout, x = SPAttention(), ShardedKVCache(capacity=2), Layout.replicated(1), ones(device)
    attention(*x, layout, cache=cache)
    with graphs.available():
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            out = attention(*x, layout, cache=cache)
        graph.replay()
        last = out.clone()
        graph.replay()
    assert torch.equal(last, x[0]) and out.isnan().all() and cache.seq_len == 2


def test_only_a_warm_step_is_captured(device):
    attention, layout, x = SPAttention(softmax_scale=0.123), Layout.replicated(1), ones(device)
    growing, reserved = ShardedKVCache(), ShardedKVCache(capacity=9)
    for cache in (growing, reserved):
        attention(*ones(device, 2), Layout.replicated(2), cache=cache)
    refusals = {"Only a decode step": growing, "at its first call": ShardedKVCache(capacity=9), "Warm up": reserved}
    for message, cache in refusals.items():
        with (
            graphs.available(),
            pytest.raises(UnsupportedError, match=message),
            torch.cuda.graph(torch.cuda.CUDAGraph()),
        ):
            attention(*x, layout, cache=cache)
    assert growing.seq_len == reserved.seq_len == 2


def test_passing_the_capacity_raises_and_appends_nothing(device):
    talk = Conversation(device)
    talk.cache = ShardedKVCache(capacity=12)
    talk.say(Layout.zigzag(10))
    for layout in (Layout.replicated(3), Layout.contiguous(3)):
        x = layout.shard(talk.draw(2, 3, KV_HEADS)).to(device)
        with pytest.raises(UnsupportedError, match="holds 10 tokens, and 3 more would pass its capacity of 12"):
            talk.attention(x, x, x, layout, cache=talk.cache)
    q, k = (talk.draw(2, 1, heads).to(device) for heads in (HEADS, KV_HEADS))
    by_head = torch.ones(2, HEADS, 1, dtype=torch.bool, device=device)
    with pytest.raises(UnsupportedError, match="one key_mask for all heads"):
        talk.attention(q, k, k, Layout.replicated(1), key_mask=by_head, cache=talk.cache)
    talk.say(Layout.replicated(2))
    talk.verify()


@pytest.mark.parametrize("capacity", [None, 8])
def test_a_call_that_would_see_a_freed_token_is_refused(device, capacity):
    cache, fitting = ShardedKVCache(capacity=capacity, keep_last=4, keep_first=2), SPAttention(window_size=(4, 0))
    SPAttention(causal=True)(*ones(device, 10), Layout.replicated(10), cache=cache)  # nothing is freed until it ends
    for (left, token), layout in product([(5, 5), (-1, 2)], [Layout.replicated(1), Layout.contiguous(3)]):
        with pytest.raises(UnsupportedError, match=f"to token {token}, but the cache has freed tokens 2 to 5"):
            SPAttention(window_size=(left, 0))(*map(layout.shard, ones(device, layout.seq_len)), layout, cache=cache)
    fitting(*ones(device), Layout.replicated(1), cache=cache)
    assert cache.seq_len == 11
    cache.crop(10)
    with pytest.raises(UnsupportedError, match="to token 6, but the cache has freed tokens 2 to 6"):
        fitting(*ones(device), Layout.replicated(1), cache=cache)


on_cpu = pytest.mark.skipif(ON_GPU, reason="the cache's bookkeeping is the same on every device")


@needs_ranks(2)
@pytest.mark.parametrize("capacity", [None, 64])
@pytest.mark.parametrize("tokens", [25, pytest.param(1, marks=[pytest.mark.slow, on_cpu])])
def test_a_windows_memory_stays_flat_over_10_000_tokens(device, capacity, tokens):
    attention, cache = SPAttention(window_size=(64, 0), check=False), ShardedKVCache(capacity=capacity, keep_last=64)
    layout, x, sizes = Layout.replicated(tokens), ones(device, tokens), []
    for _ in range(10_000 // tokens):
        out = attention(*x, layout, cache=cache)
        sizes.append(cache.nbytes)
    assert cache.seq_len == 10_000
    assert max(sizes) == max(sizes[: len(sizes) // 10]) < 200 * 2 * HEAD_DIM * DTYPE.itemsize
    torch.testing.assert_close(out, x[0])


@several_ranks
def test_ranks_with_different_caches_are_told(device):
    with pytest.raises(RankMismatchError, match="capacity=8"):
        SPAttention()(*ones(device), Layout.replicated(1), cache=ShardedKVCache(capacity=9 if RANK else 8))


@needs_ranks(1)
def test_bad_arguments_are_named():
    for arguments in ({"capacity": 0}, {"keep_last": -1}, {"keep_first": 2}, {"capacity": 1.5}):
        with pytest.raises((ValueError, TypeError), match=next(iter(arguments))):
            ShardedKVCache(**arguments)
    with pytest.raises(UnsupportedError, match="over the limit"):
        ShardedKVCache(capacity=2**31)
