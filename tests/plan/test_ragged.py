"""The kernel calls for a mask, where there is a ragged kernel."""

import random

import pytest
import torch

from benchmarks.mask_cases import CASES
from sp_attn import Mask
from sp_attn.plan import ragged
from sp_attn.plan.build import build_plan
from sp_attn.plan.geometry.blocks import BlockRules
from sp_attn.plan.geometry.placement import contiguous
from sp_attn.plan.model import Details, Problem, Tactic
from sp_attn.plan.schedule.passes import draft_passes
from sp_attn.plan.schedule.steps import Allocate, Attend, AttendBackward, Cast
from tests.random_masks import USES, random_mask, use

VARLEN, ANY = BlockRules("varlen"), BlockRules("any")


def calls_of(mask, rules, heads=32):
    blocks = mask._geometry.blocks(((0, mask.q_len),), ((0, mask.kv_len),))
    return ragged.share_calls(blocks, (), rules, True, heads)


@pytest.mark.parametrize("rules", [VARLEN, ANY, BlockRules("single", square_causal=True)], ids=lambda x: x.batching)
def test_calls_hold_each_visible_pair_once_and_obey_the_ragged_kernel(monkeypatch, rules):
    for name, value in {"DENSE_SIDE": 6, "MERGED_ROW_COST": 0, "CALL_COST": 0}.items():
        monkeypatch.setattr(ragged, name, value)
    drawn = [random_mask(random.Random(seed), "slices", 40, 50) for seed in range(300)]
    for mask, visible in [*drawn, *(use(name, 13) for name in USES)]:
        times = torch.zeros(visible.shape, dtype=torch.int64)
        for call in calls_of(mask, rules):
            seen = [(row, *block.visible(row)) for block in call.blocks for row in range(block.q_start, block.q_stop)]
            rows, firsts, stops = map(list, zip(*seen, strict=True))
            assert (rows, firsts, stops) == (sorted(set(rows)), sorted(firsts), sorted(stops))
            for row, first, stop in seen:
                times[slice(*call.rows), slice(*call.keys)][row, first:stop] += 1
        assert torch.equal(times, visible.long())


@pytest.mark.parametrize("name", CASES)
def test_the_masks_of_real_models_take_two_calls_and_no_total_in_fp32(name):
    mask = CASES[name](1 / 8 if name == "block-diffusion" else 1, torch.device("cpu")).mask  # that one is scanned
    whole = contiguous(mask.q_len, 1)
    plan = build_plan(Problem(whole, whole, mask._geometry, 32, 8), Tactic("ulysses", 1, 32), 0)
    kernels = {"forward_rules": VARLEN, "backward_rules": ANY, "has_ragged_kernel": True}
    for schedule in draft_passes(plan, Details(1, 128, 128, 2, gradients=True, has_mask=True, **kernels)):
        assert 1 <= sum(isinstance(step, Attend | AttendBackward) for step in schedule.steps) <= 2
        assert not [step for step in schedule.steps if isinstance(step, Allocate | Cast)]


def test_a_chain_is_cut_only_where_its_work_outweighs_the_calls():
    mask = CASES["image-spans"](1, torch.device("cpu")).mask
    assert [call.ragged for call in calls_of(mask, VARLEN, heads=1)] == [True]
    assert [call.ragged for call in calls_of(mask, VARLEN, heads=128)] == [True, False]


@pytest.mark.parametrize("rules", [VARLEN, ANY], ids=lambda x: x.batching)
def test_no_call_spans_a_long_run_of_rows_that_it_does_not_use(rules):
    whole, ends = (0, 40_000), [(1000, 1100), (39_000, 39_100)]
    mask = Mask.from_slices([(whole, (200, 900), "full"), *((rows, (0, 100), "full") for rows in ends)], 40_000, 900)
    assert [call.rows for call in calls_of(mask, rules)] == [whole, *ends]
