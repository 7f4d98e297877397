"""The examples, started as their users start them: on up to two GPUs, or else on two CPU ranks."""

import os
import re

import pytest
import torch
from PIL import Image

from tests.launching import torchrun

pytestmark = pytest.mark.slow  # the GPU job runs them

RANKS = min(torch.cuda.device_count(), 2) or 2  # the examples take one GPU per rank


def output_of(example, *arguments):
    env = os.environ | {"HF_HUB_OFFLINE": "1"}
    result = torchrun(RANKS, f"examples/{example}.py", *arguments, timeout=600, env=env)
    assert result.returncode == 0, result.stdout[-8000:]
    return result.stdout


def test_training_learns():
    losses = [float(x) for x in re.findall(r"step \d+: loss (\S+)", output_of("train_language_model"))]
    assert len(losses) == 10 and losses[-1] < losses[0] / 2


def test_generation_caches_the_prompt_and_new_tokens():
    assert "46 tokens cached" in output_of("generate_text", "--new-tokens=5", "--chunk=20", "--sample")


def test_diffusion_paints_a_video(tmp_path):
    output = tmp_path / "noise.gif"
    assert f"on {RANKS} rank(s)" in output_of("diffusion", "--frames=5", "--output", output)
    with Image.open(output) as video:
        assert (video.n_frames, video.size) == (5, (80, 48))
