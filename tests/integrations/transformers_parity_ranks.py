"""The parity command. Runs on every rank of a torchrun launch, which saves it a start-up."""

import re

import pytest
import torch
import torch.distributed as dist

from benchmarks.parity import compare, main, rouge_l
from tests.integrations.transformers_models import device, from_first_rank  # noqa: F401


def test_parity_command(monkeypatch, capsys):
    sizes = ("--prompt-tokens=16", "--new-tokens=3", "--rounds=1")
    monkeypatch.setattr(dist, "destroy_process_group", lambda: None)
    main(["stock", "strategy=hybrid,ulysses_degree=2", *sizes])
    output = from_first_rank(lambda: capsys.readouterr().out)
    assert "token ids: identical" in output and output.count(" ms ") == 4
    assert 0 < float(re.search(r"gap: (\S+)", output)[1]) < 1e-4


def test_parity_measures():
    assert rouge_l("ABCBDAB", "BDCABA") == 8 / 13 and rouge_l("ab", "") == 0
    logits = torch.zeros(2, 3, 2)
    logits[1, 1:, 0] = torch.tensor([3.0, 99.0]).log()  # odds of 3 to 1 at the first unequal token
    alike, gap = compare(torch.tensor([[0, 1, 0], [0, 0, 0]]), logits)
    assert alike == 1 and gap == pytest.approx(0.6931, abs=1e-4)
