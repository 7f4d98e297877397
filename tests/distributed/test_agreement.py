"""Ranks that disagree, fail or stay away get an error on every rank, and no data moves."""

from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

from sp_attn import (
    Layout,
    Links,
    RankMismatchError,
    ShardedKVCache,
    SkipSoftmax,
    SPAttention,
    UnsupportedError,
    VideoSparse,
)
from sp_attn.integrations.step_check import StepCheck
from tests.distributed.harness import (
    DTYPE,
    RANK,
    SIZE,
    assert_values,
    counted_bytes,
    counting_inputs,
    needs_ranks,
    several_ranks,
)

pytestmark = several_ranks
ODD_ONE = RANK == SIZE - 1
LENGTH = 2 * SIZE


def call(device, options=None, heads=(4, 4), batch=1, layout=Layout.contiguous, change=lambda x: x, **arguments):
    inputs = map(change, counting_inputs(2, device, heads, batch))
    arguments = {name: value.to(device) if torch.is_tensor(value) else value for name, value in arguments.items()}
    return SPAttention(**options or {})(*inputs, layout and layout(LENGTH), **arguments)


# The field that the error must name, the odd rank's value as it must show it, and how that rank's call differs.
DIFFERENCES = [
    ("batch size", "2", {"batch": 2}),
    ("heads", "8", {"heads": (8, 4)}),
    ("kv_heads", "2", {"heads": (4, 2)}),
    ("head_dim", "8", {"change": lambda x: x[..., :8]}),
    ("dtype", "torch.float16", {"change": lambda x: x.half()}),
    ("layout", rf"{LENGTH} tokens, the first rank holding \[0, 1\).*", {"layout": Layout.zigzag}),
    ("layout", "None", {"layout": None}),
    ("kv_layout", ".* tokens.*", {"kv_layout": "zigzag"}),
    ("causal", "True", {"options": {"causal": True}}),
    ("strategy", "'ring'", {"options": {"strategy": "ring"}}),
    ("backend", "'reference'", {"options": {"backend": "reference"}}),
    ("window_size", r"\(1, 1\)", {"options": {"window_size": (1, 1)}}),
    ("softmax_scale", "0.5", {"options": {"softmax_scale": 0.5}}),
    ("softcap", "5.0", {"options": {"softcap": 5}}),
    ("skip_softmax", "SkipSoftmax.*", {"options": {"skip_softmax": SkipSoftmax(0.1), "backend": "reference"}}),
    ("deterministic", "True", {"options": {"deterministic": True}}),
    ("links", "Links.*ranks_per_node=2.", {"options": {"links": Links(ranks_per_node=2)}}),
    ("ulysses_degree", "1", {"options": {"strategy": "hybrid", "ulysses_degree": 1}}),
    ("timestep", "0.5", {"options": {"skip_softmax": SkipSoftmax()}, "timestep": 0.5}),
    ("requires_grad", "q, k, v", {"change": lambda x: x.requires_grad_()}),
    ("key_mask", "a mask.*", {"key_mask": torch.ones(1, 2, dtype=torch.bool)}),
    ("cu_seqlens", rf"\(0, 1, {LENGTH}\)", {"cu_seqlens": [0, 1, LENGTH]}),
    ("sinks", "given", {"sinks": torch.zeros(4)}),
    ("return_lse", "True", {"return_lse": True}),
    ("sparse", "VideoSparse.*", {"options": {"sparse": VideoSparse((1, 1, LENGTH), topk=1)}}),
    ("cache", "empty", {"cache": ShardedKVCache()}),
    ("tag", "7", {"tag": 7}),
]


@pytest.mark.parametrize(("field", "value", "difference"), DIFFERENCES, ids=[row[0] for row in DIFFERENCES])
def test_a_difference_is_named_on_every_rank(device, field, value, difference):
    if "kv_layout" in difference:
        difference = {"kv_layout": Layout.zigzag(LENGTH)}
    with counted_bytes() as moved, pytest.raises(RankMismatchError) as raised:
        call(device, **difference if ODD_ONE else {})
    out = call(device)
    raised.match(rf"\n  {field}.*: .* on ranks? 0.*; {value} on rank {SIZE - 1}")
    assert moved["calls"] == 0
    assert_values(out, 0.5)


MASK, GRID = torch.ones(1, 2, dtype=torch.bool), (1, 1, LENGTH)
SKIPS = {"backend": "reference", "skip_softmax": SkipSoftmax(0.1, disabled_until_timestep=0.5)}
SPARSE = {"options": {"sparse": VideoSparse(GRID, topk=1)}}
# Where all ranks use a feature, but in different ways: the field, the others' call and the odd rank's.
FINER_DIFFERENCES = [
    ("cu_seqlens", {"cu_seqlens": [0, 1, LENGTH]}, {"cu_seqlens": [0, 2, LENGTH]}),
    ("key_mask", {"key_mask": MASK}, {"key_mask": MASK.expand(1, 4, 2)}),
    ("skip_softmax active", {"options": SKIPS, "timestep": 0.5}, {"options": SKIPS, "timestep": 0.5000001}),
    ("sparse", SPARSE, {"options": {"sparse": VideoSparse(GRID[::-1], topk=1)}}),
    ("gate", SPARSE, {**SPARSE, "gate": counting_inputs(2, "cpu")[0]}),
]


@pytest.mark.parametrize(("field", "usual", "odd"), FINER_DIFFERENCES, ids=[row[0] for row in FINER_DIFFERENCES])
def test_a_difference_within_a_feature_is_named(device, field, usual, odd):
    with counted_bytes() as moved, pytest.raises(RankMismatchError, match=rf"\n  {field}: .* on rank {SIZE - 1}"):
        call(device, **odd if ODD_ONE else usual)
    assert moved["calls"] == 0


def test_caches_that_differ_are_named_and_nothing_is_appended(device):
    cache = ShardedKVCache()
    call(device, cache=cache)
    cache.crop(LENGTH - ODD_ONE)
    with pytest.raises(RankMismatchError, match=rf"cache: {LENGTH} tokens.*; {LENGTH - 1} tokens"):
        call(device, cache=cache)
    assert cache.seq_len == LENGTH - ODD_ONE


def test_caches_that_were_reordered_differently_are_named(device):
    cache = ShardedKVCache()
    call(device, batch=2, cache=cache)
    cache.reorder([0, int(ODD_ONE)])
    with pytest.raises(RankMismatchError, match=r"cache: .*reordered"):
        call(device, batch=2, cache=cache)


@pytest.mark.parametrize("layout", [Layout.contiguous, None])
def test_a_rank_with_invalid_input_raises_its_own_error_and_the_others_quote_it(device, layout):
    with pytest.raises(ValueError if ODD_ONE else RankMismatchError) as raised:
        call(device, layout=layout, heads=(4, 3) if ODD_ONE else (4, 4))
    out = call(device, layout=layout)
    raised.match("q's 4 heads must be a multiple of the 3" if ODD_ONE else f"rank {SIZE - 1} raised ValueError: q's 4")
    assert_values(out, 0.5)


def test_backwards_in_different_orders_are_refused(device):
    outs = [call(device, change=lambda x: x.requires_grad_()) for _ in range(2)]
    with pytest.raises(RankMismatchError, match="backward of: the group's checked call number"):
        outs[ODD_ONE].sum().backward()
    assert_values(call(device), 0.5)


def test_a_refusal_in_one_ranks_backward_is_quoted(device):
    out, lse = call(device, change=lambda x: x.requires_grad_(), return_lse=True)
    with pytest.raises(UnsupportedError if ODD_ONE else RankMismatchError, match="backpropagate through the LSE"):
        (lse if ODD_ONE else out).sum().backward()


class Step:
    def __init__(self, time):
        self.time = torch.tensor(time)


def test_a_models_step_compares_inputs_by_value_and_counts_forwards(device):
    def forward(check, lengths):
        with check.step() as fields:
            fields["mask"] = torch.arange(32, device=device) < torch.tensor(lengths, device=device)[:, None]

    check = StepCheck(None, {})
    forward(check, (9, 13))
    with pytest.raises(RankMismatchError, match="mask: "):
        forward(check, (24, 7) if ODD_ONE else (9, 13))  # a checksum that is linear in the place finds these equal
    with pytest.raises(RankMismatchError, match=r"step \(forwards of this model so far\)"):
        forward(StepCheck(None, {}) if ODD_ONE else check, (9, 13))


def test_a_tag_is_checked_by_value_even_without_check(device):
    call(device, {"check": False}, tag={"step": torch.tensor(3, device=device), "names": {"a", "b", "c"}})
    with pytest.raises(RankMismatchError, match="tag"):
        call(device, {"check": False}, tag=RANK)
    call(device, tag=Step(0.5))
    with pytest.raises(RankMismatchError, match="tag"):
        call(device, tag=Step(0.5 + 1e-5 * ODD_ONE))


@needs_ranks(2)
def test_the_thousandth_call_is_checked_and_the_store_does_not_grow(device):
    attention, layout = SPAttention(strategy="ring"), Layout.contiguous(LENGTH)
    q, k, v = counting_inputs(2, device)

    def key_count():
        dist.barrier()
        count = dist.group.WORLD.get_group_store().num_keys()
        dist.barrier()
        return count

    def step(number):  # each rank's tokens are one document, so the check is all that they exchange
        return attention(q, k, v, layout, cu_seqlens=[0, 2, 4], tag=number)

    step(0), step(1)
    keys_before = key_count()
    for number in range(2, 1000):
        step(number)
    with pytest.raises(RankMismatchError, match="tag: 1000 on rank 0; 1001 on rank 1"):
        step(1000 + RANK)
    assert key_count() == keys_before


def test_a_rank_that_stays_away_is_named_and_learns_of_it_later(device):
    group = dist.new_group(timeout=timedelta(seconds=120))
    attention = SPAttention(group, timeout=3 if SIZE < 6 else 6)
    q = torch.zeros(1, 2, 1, 8, dtype=DTYPE, device=device)
    errors = []
    for absent in (ODD_ONE, False, False):
        if not absent:
            with pytest.raises(RankMismatchError) as raised:
                attention(q, q, q)
            errors.append(raised)
        dist.barrier()
    for raised in errors:
        raised.match(f"^rank {SIZE - 1} did not arrive")


@needs_ranks(2)
def test_the_timeout_defaults_to_the_groups(device):
    group = dist.new_group(timeout=timedelta(seconds=5))
    if RANK == 0:
        with pytest.raises(RankMismatchError, match=r"rank 1 did not arrive .* 5 s"):
            SPAttention(group)(*counting_inputs(2, device))
    dist.barrier()
