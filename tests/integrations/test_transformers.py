"""Starts the Transformers tests, examples and parity command under torchrun."""

import os
import re

import pytest
import torch

from tests.launching import ON_CPU, torchrun

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
# The fp32 tests stay on the CPU wherever they run. Only the launcher downloads.
OFFLINE = ON_CPU | {"HF_HUB_OFFLINE": "1"}


def run_on_ranks(ranks, *names, env=OFFLINE):
    files = [f"tests/integrations/transformers_{name}_ranks.py" for name in names]
    result = torchrun(ranks, "-m", "pytest", "-q", "-x", "-p", "no:cacheprovider", *files, timeout=900, env=env)
    assert result.returncode == 0, result.stdout[-8000:]
    assert result.stdout.count(" passed") == ranks


def output_of(*arguments):
    result = torchrun(2, *arguments, timeout=300, env=OFFLINE)
    assert result.returncode == 0, result.stdout[-8000:]
    return result.stdout


@pytest.fixture(scope="module")
def smollm():
    from huggingface_hub import snapshot_download

    try:
        snapshot_download(SMOLLM, allow_patterns=["*.json", "model.safetensors"], etag_timeout=10)
    except Exception as error:
        if os.environ.get("CI"):
            raise
        pytest.skip(f"{SMOLLM} cannot be fetched: {error}")


def test_tiny_models_on_2_ranks():
    run_on_ranks(2, "training", "generation", "refusals", "memory", "bf16")


def test_tiny_models_on_4_ranks():
    run_on_ranks(4, "training", "generation", "memory")


@pytest.mark.parametrize("ranks", [2, 4])
def test_smollm(smollm, ranks):
    run_on_ranks(ranks, "smollm")


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_bf16_over_nccl():
    from sp_attn import SPAttention, UnsupportedError

    q = torch.zeros(1, 8, 1, 128, dtype=torch.bfloat16, device="cuda")
    try:
        SPAttention(backend="fa3").explain(q, q, q)
    except UnsupportedError as error:
        pytest.skip(str(error))
    run_on_ranks(2, "bf16", env=None)


def test_training_example_learns():
    losses = [float(x) for x in re.findall(r"loss (\S+)", output_of("examples/train_language_model.py"))]
    assert len(losses) == 10 and losses[-1] < losses[0] / 2


def test_generation_example():
    assert "46 tokens cached" in output_of("examples/generate_text.py", "--new-tokens=5", "--chunk=20", "--sample")


def test_parity_command():
    sizes = ("--prompt-tokens=16", "--new-tokens=3", "--rounds=1")
    output = output_of("-m", "benchmarks.parity", "stock", "strategy=hybrid,ulysses_degree=2", *sizes)
    assert "token ids: identical" in output and output.count(" ms ") == 4
    assert 0 < float(re.search(r"gap: (\S+)", output)[1]) < 1e-4


def test_parity_measures():
    from benchmarks.parity import compare, rouge_l

    assert rouge_l("ABCBDAB", "BDCABA") == 8 / 13 and rouge_l("ab", "") == 0
    logits = torch.zeros(2, 3, 2)
    logits[1, 1:, 0] = torch.tensor([3.0, 99.0]).log()  # odds of 3 to 1 at the first unequal token
    alike, gap = compare(torch.tensor([[0, 1, 0], [0, 0, 0]]), logits)
    assert alike == 1 and gap == pytest.approx(0.6931, abs=1e-4)
