"""Properties of plans, checked by playing all ranks' plans on token numbers instead of tensors."""

import random
from collections import Counter
from itertools import product

import pytest

from sp_attn.layout import _place
from sp_attn.plan.build import build_plan
from sp_attn.plan.calls import group_calls
from sp_attn.plan.choose import strategies
from sp_attn.plan.geometry import placement
from sp_attn.plan.geometry.band_mask import fitted_mask
from sp_attn.plan.geometry.blocks import CAUSAL, FULL, BlockRules
from sp_attn.plan.geometry.ranges import count, span
from sp_attn.plan.model import Problem, Tactic
from tests.oracle import visibility
from tests.random_cases import HEAD_COUNTS, cuts, random_layout, random_window, spelled

RULES = [BlockRules("single"), BlockRules("single", square_causal=True), BlockRules("varlen"), BlockRules("any")]


def random_problem(rng, size):
    """The problem, and its mask as a matrix."""

    def placed(length):
        layout = random_layout(rng, length, size, documents)
        return _place(layout._kind, layout._argument, size)

    length = rng.choice([0, 1, 2, size, rng.randint(3, 40), rng.randint(3, 40)])
    documents = cuts(rng, length, rng.randint(1, 6)) if rng.random() < 0.4 else None
    queries = placed(length)
    keys = placed(rng.randint(0, 40)) if documents is None and rng.random() < 0.3 else queries
    window = random_window(rng, length)
    window = (window[0], 0) if rng.random() < 0.5 else window
    mask = fitted_mask(queries.length, keys.length, window, documents and tuple(documents))
    visible = visibility(queries.length, keys.length, window=window, documents=documents)
    return Problem(queries, keys, mask, *rng.choice(HEAD_COUNTS)), visible


def random_tactic(rng, problem):
    strategy, degree = rng.choice(strategies(problem.queries.size))
    flags = {"split_queries": rng.random() < 0.7, "taper": rng.random() < 0.3}
    return Tactic(strategy, degree, rng.choice([1, 2, problem.heads]), **flags)


def deliver(routes, holdings):
    """Play one exchange. A holding is, for "q" and "kv", (positions, heads).

    Returns each rank's {cell: senders' cells}.
    """
    messages = {}
    for rank, route in enumerate(routes):
        assert [piece.peer for piece in route.sends] == sorted({piece.peer for piece in route.sends})
        for peer, rows, *runs in route.sends:
            assert peer // route.reach.ranks == rank // route.reach.ranks
            messages[rank, peer] = [
                (tensor, positions[row], head_numbers[head])
                for row in spelled(rows)
                for tensor, (positions, head_numbers) in holdings[rank].items()
                for head in range(*runs[tensor == "kv"])
            ]
    parcels = []
    for rank, route in enumerate(routes):
        assert route.reach == routes[0].reach
        assert [piece.peer for piece in route.receives] == sorted({piece.peer for piece in route.receives})
        parcel = {}
        for peer, rows, heads, kv_heads in route.receives:
            runs = {"q": heads, "kv": kv_heads}
            cells = [(name, row, head) for row in spelled(rows) for name, run in runs.items() for head in range(*run)]
            for cell, content in zip(cells, messages.pop((peer, rank)), strict=True):
                parcel.setdefault(cell, []).append(content)
        assert len(parcel) == route.rows * (route.heads + route.kv_heads)
        parcels.append(parcel)
    assert not messages, "a send has no receive"
    return parcels


def expected_parcel(tensors, positions, heads):
    return {
        (tensor, row, index): [(tensor, position, head)]
        for tensor in tensors
        for row, position in enumerate(spelled(positions))
        for index, head in enumerate(range(*heads))
    }


def of_tensors(parcel, tensors):
    return {cell: content for cell, content in parcel.items() if cell[0] in tensors}


def check_head_exchange(problem, plans):
    """Each wave gets the tokens and heads that it believes it has, and each holder gets each output once."""
    queries, keys, heads, kv_heads = problem.queries, problem.keys, problem.heads, problem.kv_heads
    ranks = range(queries.size)
    held = [(spelled(queries.held(rank)), range(heads)) for rank in ranks]
    held_kv = [(spelled(keys.held(rank)), range(kv_heads)) for rank in ranks]
    kv, outputs = [{} for _ in ranks], Counter()
    for waves in zip(*(plan.waves for plan in plans), strict=True):
        arrived = [{} for _ in ranks]
        for routes in zip(*(wave.inputs for wave in waves), strict=True):
            for rank, parcel in enumerate(deliver(routes, [{"q": held[r], "kv": held_kv[r]} for r in ranks])):
                arrived[rank] |= parcel
                if routes[rank].kv_heads:
                    kv[rank] = of_tensors(parcel, ("kv",))
        returned = deliver([wave.output for wave in waves], [{"q": held[rank]} for rank in ranks])
        for rank, wave in enumerate(waves):
            wanted = expected_parcel(("q",), wave.queries, wave.heads)
            assert of_tensors(arrived[rank], ("q",)) == wanted
            assert {cell: sorted(set(contents)) for cell, contents in returned[rank].items()} == wanted
            if span(wave.heads):
                assert kv[rank] == expected_parcel(("kv",), wave.stages[0].keys, wave.kv_heads)
            for _, rows, run, _ in wave.output.sends:
                outputs.update(product([rank], spelled(rows), range(*run)))
    everything = [(r, row, head) for r in ranks for row in range(queries.local_lengths[r]) for head in range(heads)]
    assert outputs == Counter(everything)


def check_stages(plans, visible):
    for waves in zip(*(plan.waves for plan in plans), strict=True):
        own = [{"kv": (spelled(wave.stages[0].keys), range(*wave.kv_heads))} for wave in waves]
        for stages in list(zip(*(wave.stages for wave in waves), strict=True))[1:]:
            for wave, stage, parcel in zip(waves, stages, deliver([s.route for s in stages], own), strict=True):
                assert parcel == expected_parcel(("kv",), stage.keys, wave.kv_heads)
                assert visible[spelled(wave.queries)][:, spelled(stage.keys)].any(0).all(), "an unseen key was sent"
        for wave in waves:
            for blocks in (stage.blocks for stage in wave.stages if stage.blocks):
                spanned = spelled(wave.queries)[blocks[0].q_start : blocks[-1].q_stop]
                assert visible[spanned].any(1).all(), "a kernel is given a row that sees nothing"


def computed_pairs(problem, plans, rules):
    group, pairs = problem.heads // problem.kv_heads, Counter()
    for wave in (wave for plan in plans for wave in plan.waves if span(wave.heads)):
        ratio = span(wave.heads) // span(wave.kv_heads)  # how a kernel pairs the wave's heads
        assert [wave.kv_heads[0] + i // ratio for i in range(span(wave.heads))] == [
            h // group for h in range(*wave.heads)
        ]
        queries = spelled(wave.queries)
        for stage in wave.stages:
            keys = spelled(stage.keys)
            for call in group_calls(stage.blocks, rules):
                check_call(call, rules, problem.mask.has_window)
                for block in call.blocks:
                    for row, key in product(range(block.rows), range(block.keys)):
                        ahead = key - (row + block.keys - block.rows)
                        if (block.left < 0 or -ahead <= block.left) and (block.right < 0 or ahead <= block.right):
                            position = (
                                queries[call.rows[0] + block.q_start + row],
                                keys[call.keys[0] + block.k_start + key],
                            )
                            pairs.update((*position, head) for head in range(*wave.heads))
    return pairs


def check_call(call, rules, has_window):
    first, last = call.blocks[0], call.blocks[-1]
    assert (first.q_start, first.k_start, last.q_stop, last.k_stop) == (0, 0, span(call.rows), span(call.keys))
    for block in call.blocks:
        assert block.band in (FULL, CAUSAL) or has_window
        assert block.band == FULL or block.rows <= block.keys
        assert not (rules.square_causal and block.band == CAUSAL) or block.rows == block.keys
    for upper, lower in zip(call.blocks, call.blocks[1:], strict=False):
        assert upper.q_stop <= lower.q_start
        assert all(a <= b for a, b in zip(upper.visible(upper.q_stop - 1), lower.visible(lower.q_start), strict=True))
        assert rules.batching == "any" or upper.k_stop <= lower.k_start
        assert rules.batching != "varlen" or upper.band == lower.band


@pytest.mark.parametrize("seed", range(600))
def test_every_visible_pair_is_computed_once_and_every_send_is_received(seed):
    rng = random.Random(seed)
    size = rng.choice([1, 2, 3, 4, 6, 8])
    problem, visible = random_problem(rng, size)
    tactic = random_tactic(rng, problem)
    plans = [build_plan(problem, tactic, rank) for rank in range(size)]
    if plans[0].waves[0].inputs:
        check_head_exchange(problem, plans)
    check_stages(plans, visible)
    expected = Counter((row, key, head) for row, key in visible.nonzero().tolist() for head in range(problem.heads))
    assert computed_pairs(problem, plans, rng.choice(RULES)) == expected
    for rank in range(size):
        held = problem.queries.held(rank)
        assert problem.mask.work(held) == visible[spelled(held)].sum()


@pytest.mark.parametrize(("strategy", "degree"), [("ring", 1), ("gather", 1), ("hybrid", 8), ("ulysses", 1024)])
def test_a_thousand_ranks_pair_up_and_share_the_work_evenly(strategy, degree):
    size, length, heads = 1024, 2**24, 32
    layout = placement.zigzag(length, size)
    problem = Problem(layout, layout, fitted_mask(length, length, (-1, 0), None), heads, 8)
    plans = {rank: build_plan(problem, Tactic(strategy, degree, heads), rank) for rank in (0, 8, 513, 1023)}

    def routes(plan):
        return [route for wave in plan.waves for route in (*wave.inputs, wave.output, *(s.route for s in wave.stages))]

    def sizes(pieces, peer):
        return [(count(rows), list(map(span, runs))) for other, rows, *runs in pieces if other == peer]

    for (a, plan_a), (b, plan_b) in product(plans.items(), repeat=2):
        for mine, theirs in zip(routes(plan_a), routes(plan_b), strict=True):
            assert (mine and sizes(mine.sends, b)) == (theirs and sizes(theirs.receives, a))
    for plan in plans.values():
        area = sum(
            span(wave.heads) * (block.rows * block.keys - (block.band == CAUSAL) * block.rows * (block.rows - 1) // 2)
            for wave in plan.waves
            for stage in wave.stages
            for block in stage.blocks
        )
        assert area == pytest.approx(heads * length * (length + 1) / 2 / size, rel=1e-4)


def test_zigzag_ring_makes_one_call_per_stage():
    layout = placement.zigzag(64, 4)
    problem = Problem(layout, layout, fitted_mask(64, 64, (-1, 0), None), 2, 2)
    for rank in range(4):
        (wave,) = build_plan(problem, Tactic("ring", 1, 2), rank).waves
        assert [[block.band for block in stage.blocks] for stage in wave.stages] == [[CAUSAL], [FULL], [FULL], [FULL]]


def test_a_window_is_one_block_and_documents_are_one_varlen_call():
    whole = ((0, 100),)
    assert [block.band for block in fitted_mask(100, 100, (7, 0), None).blocks(whole, whole)] == [(7, 0)]
    blocks = fitted_mask(100, 100, (-1, 0), (0, 10, 45, 100)).blocks(whole, whole)
    assert [len(call.blocks) for call in group_calls(blocks, BlockRules("varlen"))] == [3]


def test_a_ring_rank_receives_only_the_keys_in_its_window():
    layout = placement.contiguous(131_072, 8)
    problem = Problem(layout, layout, fitted_mask(131_072, 131_072, (4096, 0), None), 32, 8)
    for rank in range(8):
        (wave,) = build_plan(problem, Tactic("ring", 1, 32), rank).waves
        start = rank * 16_384
        assert [stage.keys for stage in wave.stages[1:]] == [((start - 4096, start),) if rank else ()]
