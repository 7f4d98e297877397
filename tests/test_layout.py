"""Layouts, on one process. What needs several ranks is in distributed/test_layouts.py."""

import copy
import pickle
import random
from itertools import accumulate, pairwise

import pytest
import torch

from sp_attn import Layout
from sp_attn.bench.workloads import WORKLOADS
from sp_attn.layout import _place
from sp_attn.plan.geometry.balance import balanced
from tests.random_cases import cuts, random_layout, spelled


@pytest.mark.parametrize("seed", range(200))
def test_each_token_is_owned_once_or_replicated(seed):
    rng = random.Random(seed)
    size, length = rng.choice([1, 2, 3, 6, 8, 64]), rng.randint(0, 200)
    layout = random_layout(rng, length, size, cuts(rng, length, rng.randint(1, 30)))
    placed = _place(layout._kind, layout._argument, size)
    assert layout.seq_len == placed.length == length
    assert sorted(token for ranges in (*placed.owned, placed.replicated) for token in spelled(ranges)) == [
        *range(length)
    ]
    for rank in range(size):
        held = spelled(placed.held(rank))
        assert held == sorted({*spelled(placed.owned[rank]), *spelled(placed.replicated)})
        assert len(held) == placed.local_lengths[rank]


MIXES = {
    "lognormal": lambda rng: [int(rng.lognormvariate(6, 1.5)) + 1 for _ in range(200)],
    "pareto": lambda rng: [min(int(100 * rng.paretovariate(0.8)), 65_536) for _ in range(rng.randint(20, 300))],
    "one giant": lambda rng: [100_000] + [rng.randint(1, 300) for _ in range(100)],
    "few": lambda rng: [rng.randint(1000, 30_000) for _ in range(rng.randint(1, 12))],
    "equal": lambda rng: [1000] * rng.randint(1, 60),
}


@pytest.mark.parametrize("mix", MIXES)
@pytest.mark.parametrize("size", [2, 3, 8, 20])
@pytest.mark.parametrize("seed", range(10))
def test_balanced_evens_out_causal_work_and_tokens(mix, size, seed):
    rng = random.Random(seed)
    lengths = MIXES[mix](rng)
    rng.shuffle(lengths)
    boundaries = tuple(accumulate(lengths, initial=0))
    keys_seen = torch.cat([torch.arange(1, length + 1) for length in lengths])
    owned = balanced(boundaries, size).owned
    work = [sum(keys_seen[start:stop].sum().item() for start, stop in ranges) for ranges in owned]
    tokens = [sum(stop - start for start, stop in ranges) for ranges in owned]
    assert max(work) <= 1.05 * sum(work) / size
    assert max(tokens) <= 1.05 * sum(tokens) / size
    for start, stop in pairwise(boundaries):
        if stop - start <= boundaries[-1] / size / 32:
            assert any(low <= start and stop <= high for ranges in owned for low, high in ranges), "a short one is cut"


def owners_by_document(boundaries, size):
    owner = torch.full((boundaries[-1],), -1)
    for rank, ranges in enumerate(balanced(boundaries, size).owned):
        for start, stop in ranges:
            owner[start:stop] = rank
    return [owner[start:stop] for start, stop in pairwise(boundaries)]


@pytest.mark.parametrize(("documents", "size"), [(1, 8), (2, 8), (4, 8), (8, 8), (24, 8), (2, 6), (128, 1024)])
def test_balanced_gives_equal_documents_their_own_neighbouring_ranks(documents, size):
    for owners in owners_by_document(tuple(range(0, 960 * documents + 1, 960)), size):
        ranks = owners.unique().tolist()
        assert ranks == [*range(ranks[0], ranks[0] + max(size // documents, 1))]


def test_balanced_cuts_nothing_where_whole_documents_are_even_enough():
    lengths = [length for length in (500, 300, 100, 70) for _ in range(8)]
    for owners in owners_by_document(tuple(accumulate(lengths, initial=0)), 8):
        assert len(owners.unique()) == 1


def test_balanced_spreads_a_long_document_no_wider_than_balance_needs():
    documents = owners_by_document(WORKLOADS["packed-128k"].cu_seqlens, 8)
    longest = max(documents, key=len)
    # Five ranks would be over the mean work even if they filled up with the cheapest tokens there are.
    work = torch.cat([torch.full((len(owners),), len(owners) + 1) for owners in documents]).sort().values
    filling = 5 * len(work) // 8 - len(longest)
    assert work[:filling].sum() + work[-len(longest) :].sum() > 1.03 * 5 * work.sum() / 8
    assert longest.unique().tolist() == [*range(6)]

    def keys_received(rank):
        held = [(owners == rank).nonzero() for owners in documents]
        return sum(rows.max().item() + 1 - len(rows) for rows in held if len(rows))

    # Cut over all ranks, the three longest documents alone would bring a rank 57,344.
    assert max(map(keys_received, range(8))) < len(longest)


def test_layouts_are_immutable_values():
    layout = Layout.concat(Layout.replicated(3), Layout.zigzag(8))
    twins = [
        Layout.concat(Layout.replicated(3), Layout.zigzag(8)),
        copy.deepcopy(layout),
        pickle.loads(pickle.dumps(layout)),
    ]
    assert len({layout, *twins}) == 1
    assert Layout.zigzag(8) not in (Layout.zigzag(9), Layout.contiguous(8))
    assert Layout.from_lengths([1, 2]) != Layout.from_lengths([2, 1])
    assert repr(layout) == "Layout.concat(Layout.replicated(3), Layout.zigzag(8))"
    with pytest.raises(AttributeError):
        layout.seq_len = 4


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: Layout.contiguous(-1), "seq_len must be 0 or more"),
        (lambda: Layout.zigzag(4.5), "seq_len must be an integer"),
        (lambda: Layout.from_lengths([3, -1]), "lengths must be 0 or more"),
        (lambda: Layout.from_lengths([3, 1]).positions(), "lengths has 2 entries, but the group has 1"),
        (lambda: Layout.from_ranges([[(0, 2), (3, 4)]]), "token 2 is on no rank"),
        (lambda: Layout.from_ranges([[(0, 2)], [(1, 4)]]), "token 1 is held twice"),
        (lambda: Layout.from_ranges([[(2, 4), (0, 2)]]), r"ranges_per_rank\[0\] must be in increasing order"),
        (lambda: Layout.from_ranges([[(3, 1)]]), "0 <= start <= stop"),
        (lambda: Layout.from_ranges([(0, 4)]), "each range in ranges_per_rank"),
        (lambda: Layout.balanced([1, 4]), "cu_seqlens must run from 0"),
        (lambda: Layout.contiguous(4).shard(torch.zeros(1, 5)), "4 tokens in this layout, but x has 5"),
        (lambda: Layout.contiguous(4).shard(torch.zeros(4)), "dim=1 is out of range"),
        (lambda: Layout.contiguous(4).gather(torch.zeros(1, 3)), "gather takes this rank's shard"),
    ],
)
def test_bad_layouts(build, message):
    with pytest.raises(ValueError, match=message):
        build()
