"""The benchmark of masks, on the tiny shapes that it takes without a GPU."""

import pytest
import torch
from torch.nn.attention.flex_attention import create_block_mask

from benchmarks import flex, masks
from benchmarks.mask_cases import CASES, MaskCase
from sp_attn import Mask

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="on a GPU it compiles for minutes")
CPU = torch.device("cpu")


def test_every_mask_agrees_with_its_rule_and_runs_in_replay(capsys):
    assert masks.main(["--rounds", "1", "--check-us", "20", "--ranks", "0", "7"]) == 0
    printed = capsys.readouterr().out
    assert printed.count(": ok.") == printed.count("| auto/balanced | with backward |") == 5


def test_a_mask_that_differs_from_its_rule_fails_the_run(monkeypatch, capsys):
    one_key_more = MaskCase(Mask.block_causal(64, 1), lambda b, h, q, k: k <= q + (q == 40))
    monkeypatch.setitem(CASES, "video", lambda scale, device: one_key_more)
    assert masks.main(["--masks", "video", "--rounds", "1", "--skip", "replay"]) == 1
    assert "WRONG" in capsys.readouterr().out


def test_a_block_mask_built_by_rows_is_the_one_built_whole():
    mask, rule = CASES["video"](1 / 16, CPU)
    tokens = mask.q_len
    got, expected = flex.block_mask_of(rule, tokens, CPU), create_block_mask(rule, None, None, tokens, tokens, CPU)
    for ours, theirs in zip(got.as_tuple(), expected.as_tuple(), strict=True):
        assert torch.equal(ours, theirs) if isinstance(theirs, torch.Tensor) else ours == theirs
    assert flex.visible_pairs(rule, tokens, CPU) == 98**2 * (sum(range(1, 8)) + 8 * 25)


def test_a_flag_of_a_skipped_part_is_refused(capsys):
    with pytest.raises(SystemExit):
        masks.main(["--skip", "replay", "--ranks", "1"])
    assert "has no effect" in capsys.readouterr().err
