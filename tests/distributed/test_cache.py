"""`ShardedKVCache`: every call's rows equal single-device attention over all tokens so far."""

import copy
import random
from itertools import groupby

import pytest
import torch
import torch.distributed as dist

from sp_attn import Layout, ShardedKVCache, SPAttention, UnsupportedError
from tests import oracle
from tests.distributed.harness import (
    DTYPE,
    HEAD_DIM,
    ON_GPU,
    SIZE,
    available_backends,
    counted_bytes,
    every_strategy,
    host_group,
    needs_ranks,
    several_ranks,
)

HEADS, KV_HEADS = 6, 2


class Conversation:
    """A cache, and beside it the whole sequence on one device. Checks are made by `verify`, after all collectives."""

    def __init__(self, device, batch=2, sinks=False, **options):
        self.device, self.options, self.cache = device, {"causal": True, **options}, ShardedKVCache()
        self.attention, self.generator = SPAttention(**self.options), torch.Generator().manual_seed(0)
        self.k, self.v = self.draw(batch, 0, KV_HEADS), self.draw(batch, 0, KV_HEADS)
        self.kept = torch.ones(batch, HEADS, 0, dtype=torch.bool)
        self.sinks = torch.linspace(-1, 2, HEADS) if sinks else None
        self.calls = []

    def draw(self, batch, tokens, heads):
        return torch.randn(batch, tokens, heads, HEAD_DIM, generator=self.generator).to(DTYPE)

    def say(self, layout, key_mask=None, pass_layout=True):
        batch, tokens = len(self.k), layout.seq_len
        q, k, v = (self.draw(batch, tokens, heads) for heads in (HEADS, KV_HEADS, KV_HEADS))
        kept = torch.ones(batch, 1, tokens, dtype=torch.bool) if key_mask is None else key_mask.view(batch, -1, tokens)
        self.k, self.v = torch.cat([self.k, k], 1), torch.cat([self.v, v], 1)
        self.kept = torch.cat([self.kept, kept.expand(batch, HEADS, tokens)], 2)
        k, v = (x.masked_fill(~kept.any(1)[:, :, None, None], torch.nan) for x in (k, v))
        out, lse = self.attention(
            *(layout.shard(x).to(self.device) for x in (q, k, v)),
            layout if pass_layout else None,
            key_mask=None if key_mask is None else layout.shard(key_mask, -1).to(self.device),
            sinks=None if self.sinks is None else self.sinks.to(self.device),
            cache=self.cache,
            return_lse=True,
        )
        self.calls.append((q, self.k, self.v, self.kept, layout.positions(), out, lse, self.cache.seq_len))
        return out

    def crop(self, tokens):
        self.cache.crop(tokens)
        self.k, self.v, self.kept = self.k[:, :tokens], self.v[:, :tokens], self.kept[:, :, :tokens]

    def reorder(self, indices):
        self.cache.reorder(torch.tensor(indices, device=self.device))
        self.k, self.v, self.kept = self.k[indices], self.v[indices], self.kept[indices]

    def verify(self):
        window, softcap = self.options.get("window_size", (-1, -1)), self.options.get("softcap", 0.0)
        for number, (q, k, v, kept, rows, out, lse, seq_len) in enumerate(self.calls):
            visible = oracle.visibility(q.shape[1], k.shape[1], self.options["causal"], window) & kept.unsqueeze(2)
            wide = q.double(), k.double(), v.double(), visible
            exact, exact_lse = oracle.plain_attention(*wide, softcap=softcap, sinks=self.sinks)
            sinks = None if self.sinks is None else self.sinks.to(self.device)
            fused = oracle.sdpa(*(x.to(self.device) for x in (q, k, v, visible)), sinks=sinks).cpu()
            sdpa_error = fused - oracle.plain_attention(*wide, sinks=self.sinks)[0]
            assert seq_len == k.shape[1] and out.dtype == DTYPE and out.is_contiguous()
            oracle.assert_as_accurate(f"call {number}", out, exact[:, rows], sdpa_error, DTYPE, exact)
            torch.testing.assert_close(lse.cpu().double(), exact_lse[:, :, rows], rtol=0, atol=1e-3 if ON_GPU else 1e-5)


@every_strategy
def test_prefill_in_chunks_of_any_size_and_decode(device, strategy):
    talk = Conversation(device, **strategy)
    for layout in (
        Layout.zigzag(23),
        Layout.contiguous(1),
        Layout.replicated(1),
        Layout.zigzag(14),
        Layout.replicated(3),
    ):
        talk.say(layout)
    talk.verify()


FEATURES = {
    "window": {"window_size": (9, 0)},
    "sinks and softcap": {"sinks": True, "softcap": 3.0},
    "not causal": {"causal": False},
}


@needs_ranks(1, 2, 3, 4)
@pytest.mark.parametrize("feature", FEATURES)
def test_random_conversations(device, feature):
    rng, talk = random.Random(feature), Conversation(device, **FEATURES[feature])
    layouts = [
        Layout.zigzag,
        Layout.contiguous,
        Layout.replicated,
        lambda tokens: Layout.from_lengths([0] * (SIZE - 1) + [tokens]),
        lambda tokens: Layout.concat(Layout.replicated(tokens // 2), Layout.contiguous(tokens - tokens // 2)),
    ]
    for step in range(12):
        batch, tokens = len(talk.k), rng.choice([1, 1, 2, 5, 33])
        shape = {3: (batch, tokens), 5: (batch, tokens), 9: (batch, HEADS, tokens)}.get(step)
        talk.say(layouts[step % 5](tokens), shape and torch.rand(shape, generator=talk.generator) < 0.6, step != 1)
        if step in (4, 7):
            talk.crop(rng.randrange(1, talk.cache.seq_len))
        if step == 6:
            talk.reorder([1, 1, 0])
    talk.verify()


@needs_ranks(2)
@pytest.mark.parametrize("backend", ["auto", *(name for name in available_backends() if name != "cudnn")])
def test_every_backend_decodes_a_long_cache(device, backend):
    talk = Conversation(device, backend=backend, causal=False)
    talk.say(Layout.contiguous(1500 if ON_GPU else 100))
    for tokens in (1, 1, 3):
        talk.say(Layout.replicated(tokens))
    talk.verify()


@needs_ranks(2, 4)
def test_left_padded_rows_and_ranks_that_hold_only_padding(device):
    talk, length = Conversation(device, batch=3, causal=False), 8 * SIZE
    talk.say(Layout.contiguous(length), torch.arange(length) >= torch.tensor([[0], [length - 2], [length]]))
    talk.say(Layout.replicated(1), torch.tensor([[True], [True], [False]]))
    talk.say(Layout.replicated(1))
    talk.verify()


@several_ranks
def test_decode_moves_no_keys_and_gives_all_ranks_the_same_bits(device):
    talk, sent, outs = Conversation(device), [], []
    for tokens in (10, 200):
        talk.say(Layout.zigzag(tokens))
        one = [talk.draw(2, 1, heads).to(device) for heads in (HEADS, KV_HEADS, KV_HEADS)]
        plan = talk.attention.explain(*one, Layout.replicated(1), cache=talk.cache)
        with counted_bytes() as moved:
            outs.append(talk.say(Layout.replicated(1)))
        sent.append((moved["calls"], moved["sent"], plan.strategy, plan.bytes_sent))
    first = torch.stack(outs).float().cpu()
    dist.broadcast(first, 0, group=host_group())
    results_in_fp32 = (SIZE - 1) * 2 * HEADS * (HEAD_DIM + 1) * 4
    assert sent == [(1, results_in_fp32, "decode", results_in_fp32)] * 2
    assert torch.equal(first, torch.stack(outs).float().cpu())
    talk.verify()


@needs_ranks(2, 3)
def test_auto_takes_a_short_chunk_to_the_keys_and_a_named_strategy_stays(device):
    plans = {}
    for strategy in ("auto", "ring"):
        talk, layout = Conversation(device, strategy=strategy), Layout.contiguous(4)
        talk.say(Layout.zigzag(200))
        chunk = [layout.shard(talk.draw(2, 4, heads)).to(device) for heads in (HEADS, KV_HEADS, KV_HEADS)]
        plan = talk.attention.explain(*chunk, layout, cache=talk.cache)
        with counted_bytes() as moved:
            talk.say(layout)
        plans[plan.strategy] = plan.bytes_sent, moved["sent"], talk
    assert list(plans) == ["decode", "ring"]
    for predicted, sent, talk in plans.values():
        assert predicted == sent
        talk.verify()


@needs_ranks(1, 2, 4, 8)
@pytest.mark.parametrize("layout", ["zigzag", "replicated", "all on one rank"])
def test_each_rank_holds_its_share(device, layout):
    tokens, cache = 1024, ShardedKVCache()
    layout = getattr(Layout, layout, lambda n: Layout.from_lengths([n] + [0] * (SIZE - 1)))(tokens)
    x = layout.shard(torch.zeros(1, tokens, 1, HEAD_DIM, dtype=DTYPE, device=device))
    SPAttention(causal=True)(x, x, x, layout, cache=cache)
    share = 2 * tokens * HEAD_DIM * DTYPE.itemsize / SIZE
    assert share <= cache.nbytes <= 1.4 * share


@needs_ranks(1, 2)
def test_appending_moves_the_cache_only_when_its_spare_room_is_used_up(device):
    attention, cache, homes = SPAttention(causal=True), ShardedKVCache(), []
    for layout in (Layout.zigzag(256), *[Layout.replicated(4)] * 32):
        x = layout.shard(torch.zeros(1, layout.seq_len, 1, HEAD_DIM, dtype=DTYPE, device=device))
        attention(x, x, x, layout, cache=cache)
        homes.append((cache._contents.k.data_ptr(), cache._contents.v.data_ptr()))
    assert len(set(homes[:17])) == 1, "a quarter more tokens must fit in place"
    assert len(list(groupby(homes))) == 2


@needs_ranks(1, 2)
def test_a_refused_call_appends_nothing_and_a_copy_goes_its_own_way(device):
    talk = Conversation(device)
    talk.say(Layout.zigzag(9))
    layout = Layout.replicated(1)
    q, k = (talk.draw(2, 1, heads).to(device) for heads in (HEADS, KV_HEADS))
    refusals = [
        (UnsupportedError, "cache cannot be used with gradients", (q.clone().requires_grad_(), k, k), {}),
        (UnsupportedError, "cache cannot be used with cu_seqlens", (q, k, k), {"cu_seqlens": [0, 1]}),
        (UnsupportedError, "cache cannot be used with kv_layout", (q, k, k), {"kv_layout": layout}),
        (ValueError, "of batch 2, but this call's have 1", (q[:1], k[:1], k[:1]), {}),
        (ValueError, "of kv_heads 2, but this call's have 6", (q, q, q), {}),
    ]
    for error, message, inputs, arguments in refusals:
        with pytest.raises(error, match=message):
            talk.attention(*inputs, layout, cache=talk.cache, **arguments)
    with torch.inference_mode():
        other = copy.copy(talk.cache)
        talk.reorder([1, 0])
        talk.say(layout)
    talk.attention(q, k, k, layout, cache=other)
    talk.say(layout)
    talk.crop(0)
    talk.say(Layout.replicated(2))
    talk.verify()
