"""Starts the Transformers tests under torchrun, in few launches, since each rank takes seconds to import."""

import os

import pytest
import torch

from sp_attn import SPAttention, UnsupportedError
from tests.launching import ON_CPU, pytest_on

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
# The fp32 tests stay on the CPU wherever they run. Only the launcher downloads.
OFFLINE = ON_CPU | {"HF_HUB_OFFLINE": "1"}
ON_ANY_NUMBER = ("training", "loss", "generation", "memory", "families", "vision")
FILES = {
    2: (*ON_ANY_NUMBER, "decoding", "refusals", "acceptance", "bf16", "hybrid_bf16", "parity"),
    4: ON_ANY_NUMBER,
}


def run_on_ranks(ranks, names, env):
    pytest_on(ranks, *(f"tests/integrations/transformers_{name}_ranks.py" for name in names), env=env)


@pytest.fixture(scope="module")
def why_no_smollm():
    from huggingface_hub import snapshot_download

    try:
        snapshot_download(SMOLLM, allow_patterns=["*.json", "model.safetensors"], etag_timeout=10)
    except Exception as error:
        if os.environ.get("CI"):
            raise
        return f"{SMOLLM} cannot be fetched: {error}"
    return None


@pytest.mark.slow
def test_on_four_cpu_ranks():
    """Without the real model, of which four copies decode too slowly on a few cores."""
    run_on_ranks(4, FILES[4], OFFLINE)


def test_on_two_cpu_ranks(why_no_smollm):
    run_on_ranks(2, FILES[2] + (() if why_no_smollm else ("smollm",)), OFFLINE)
    if why_no_smollm:
        pytest.skip(f"only the tiny models were tested, as {why_no_smollm}")


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_bf16_over_nccl():
    q = torch.zeros(1, 8, 1, 128, dtype=torch.bfloat16, device="cuda")
    try:
        SPAttention(backend="fa3").explain(q, q, q)
    except UnsupportedError as error:
        pytest.skip(str(error))
    run_on_ranks(2, ["bf16"], env=None)
