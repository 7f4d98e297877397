"""The examples and the parity command. Runs on every rank of a torchrun launch, which saves a start-up for each."""

import re
import runpy
import sys

import pytest
import torch
import torch.distributed as dist

from benchmarks.parity import compare, rouge_l
from tests.integrations.transformers_models import device, from_first_rank  # noqa: F401


@pytest.fixture
def output_of(monkeypatch, capsys):
    def run(path, *arguments):
        monkeypatch.setattr(sys, "argv", [path, *arguments])
        monkeypatch.setattr(dist, "init_process_group", lambda: None)
        monkeypatch.setattr(dist, "destroy_process_group", lambda: None)
        runpy.run_path(path, run_name="__main__")
        return from_first_rank(lambda: capsys.readouterr().out)

    return run


def test_training_example_learns(output_of):
    losses = [float(x) for x in re.findall(r"loss (\S+)", output_of("examples/train_language_model.py"))]
    assert len(losses) == 10 and losses[-1] < losses[0] / 2


def test_generation_example(output_of):
    assert "46 tokens cached" in output_of("examples/generate_text.py", "--new-tokens=5", "--chunk=20", "--sample")


def test_parity_command(output_of):
    sizes = ("--prompt-tokens=16", "--new-tokens=3", "--rounds=1")
    output = output_of("benchmarks/parity.py", "stock", "strategy=hybrid,ulysses_degree=2", *sizes)
    assert "token ids: identical" in output and output.count(" ms ") == 4
    assert 0 < float(re.search(r"gap: (\S+)", output)[1]) < 1e-4


def test_parity_measures():
    assert rouge_l("ABCBDAB", "BDCABA") == 8 / 13 and rouge_l("ab", "") == 0
    logits = torch.zeros(2, 3, 2)
    logits[1, 1:, 0] = torch.tensor([3.0, 99.0]).log()  # odds of 3 to 1 at the first unequal token
    alike, gap = compare(torch.tensor([[0, 1, 0], [0, 0, 0]]), logits)
    assert alike == 1 and gap == pytest.approx(0.6931, abs=1e-4)
