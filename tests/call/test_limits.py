"""Limits are refused at once, and below them planning grows about linearly."""

import random
import sys
import tracemalloc
from itertools import accumulate

import pytest
import torch

from sp_attn import Layout, Links, SPAttention, UnsupportedError
from sp_attn.plan.build import build_plan
from sp_attn.plan.choose import Conditions, rank_strategies
from sp_attn.plan.cost import GPU, Machine
from sp_attn.plan.geometry import balance, placement
from sp_attn.plan.geometry.band_mask import fitted_mask
from sp_attn.plan.holders import grow
from sp_attn.plan.model import Details, Problem
from sp_attn.plan.schedule.passes import draft_passes
from sp_attn.plan.teams import form_teams

ONE = torch.zeros(1, 1, 1, 8)


def attend(tokens=1, heads=1, **arguments):
    x = ONE.expand(1, tokens, heads, 8)  # takes no memory
    return SPAttention()(x, x, x, **arguments)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Layout.zigzag(2**30 + 1), "1,073,741,825 tokens in a sequence are over the limit of 1,073,741,824"),
        (lambda: Layout.concat(*[Layout.contiguous(2**30)] * 2), "tokens in a sequence"),
        (lambda: attend(tokens=2**31), "tokens in a sequence"),
        (lambda: attend(heads=4097), "4,097 heads are over the limit of 4,096"),
        (lambda: attend(cu_seqlens=range(10**12)), "documents in cu_seqlens are over the limit of 1,048,576"),
        (lambda: Layout.balanced(torch.zeros(1, dtype=torch.int32).expand(10**11)), "documents in cu_seqlens"),
        (lambda: Layout.balanced(n for n in range(2**20 + 2)), "documents in cu_seqlens"),
        (lambda: Layout.from_ranges([[(0, 0)] * (2**21 + 1)]), "ranges in a layout"),
    ],
)
def test_beyond_a_limit_is_refused(call, message):
    with pytest.raises(UnsupportedError, match=message):
        call()


def test_the_ranges_of_joined_layouts_add_up():
    with pytest.raises(UnsupportedError, match="2,113,536 ranges in a layout"):
        placement.concat([placement.contiguous(2**14, 2**14)] * 129)


def test_too_many_ranks_are_refused(monkeypatch):
    monkeypatch.setattr(torch.distributed, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.distributed, "get_world_size", lambda: 4097)
    with pytest.raises(UnsupportedError, match="4,097 ranks in a group are over the limit of 4,096"):
        Layout.contiguous(10**6)


def plan(ranks=8, documents=1, heads=64, tokens_each=300):
    rng = random.Random(0)
    lengths = (int(tokens_each * rng.lognormvariate(0, 1)) + 1 for _ in range(documents))
    boundaries = tuple(accumulate(lengths, initial=0))
    placed = balance.balanced(boundaries, ranks) if documents > 1 else placement.zigzag(boundaries[-1], ranks)
    problem = Problem(placed, placed, fitted_mask(placed.length, placed.length, (-1, 0), boundaries), heads, 8)
    choices = [("ulysses", ranks), ("hybrid", 4), ("ring", 1), ("gather", 1)]
    details = Details(1, 128, 128, 2, gradients=True, has_streams=True)
    candidates = rank_strategies(problem, Conditions(details, Machine(GPU, Links())), choices)
    return [draft_passes(build_plan(problem, other.tactic, ranks // 2), details).completed() for other in candidates]


def effort(**sizes):
    """Function calls and peak bytes: counts, which do not depend on the machine's load as times would."""
    calls = 0

    def count(frame, event, argument):
        nonlocal calls
        calls += event in ("call", "c_call")

    form_teams.cache_clear()
    tracemalloc.start()
    sys.setprofile(count)
    try:
        plan(**sizes)
    finally:
        sys.setprofile(None)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    return calls, peak


@pytest.mark.parametrize(
    ("grows", "sizes"),
    [
        ("ranks", {"ranks": 32, "tokens_each": 10**8}),
        ("documents", {"documents": 100}),
        ("heads", {"heads": 512, "tokens_each": 10**6}),
        ("tokens_each", {"tokens_each": 10**7}),
    ],
)
def test_planning_grows_about_linearly(grows, sizes):
    small, large = effort(**sizes), effort(**{**sizes, grows: 8 * sizes[grows]})
    assert large[0] < 12 * small[0], "function calls"
    assert large[1] < 12 * small[1], "memory"


@pytest.mark.parametrize("ranks", [2, 3, 8])
def test_a_cache_that_grows_token_by_token_stays_even_and_in_few_ranges(ranks):
    held, token = placement.contiguous(0, ranks), placement.replicated(1, ranks)
    for length in range(1, 3001):
        held = grow(held, token).whole
        assert held.length == sum(held.local_lengths) == length
        assert max(held.local_lengths) <= 1.07 * length / ranks + 2
    assert sum(map(len, held.owned)) < 100 * ranks


@pytest.mark.parametrize("ranks", [2, 3, 8])
@pytest.mark.parametrize("layout", [placement.contiguous, placement.zigzag, placement.replicated])
def test_a_cache_that_grows_by_small_chunks_stays_even_and_in_few_ranges(ranks, layout):
    held, chunk, ranges = placement.contiguous(0, ranks), layout(2 * ranks + 1, ranks), {}
    for step in range(1, 2001):
        held = grow(held, chunk).whole
        assert held.length == sum(held.local_lengths) == step * chunk.length
        assert max(held.local_lengths) <= 1.07 * held.length / ranks + 2
        ranges[step] = sum(map(len, held.owned))
    assert ranges[2000] < min(3 * ranges[100], 100 * ranks)
