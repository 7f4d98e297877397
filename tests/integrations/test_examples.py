"""The examples, started as their users start them: on up to two GPUs, or else on two CPU ranks."""

import json
import os
import re

import pytest
import torch
from PIL import Image

from tests.launching import ON_CPU, python, torchrun

pytestmark = pytest.mark.slow  # the GPU job runs those that need no download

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


def test_fine_tuning_follows_the_loss_curve_of_one_stock_process(tmp_path):
    def losses(launch, folder):
        assert launch.returncode == 0, launch.stdout[-8000:]
        state = json.loads((folder / "checkpoint-6" / "trainer_state.json").read_text())
        return [entry["loss"] for entry in state["log_history"]]

    env = ON_CPU | {"HF_HUB_DISABLE_TELEMETRY": "1"}
    whole, split = tmp_path / "whole", tmp_path / "split"
    script = f"from examples.fine_tune_with_trl import *; stock_trainer(None, 256, 6, {str(whole)!r}).train()"
    expected = losses(python("-c", script, timeout=900, env=env), whole)
    got = losses(torchrun(2, "examples/fine_tune_with_trl.py", "--output", split, timeout=900, env=env), split)
    print(f"one process: {expected}\ntwo ranks: {got}")
    assert len(got) == 6 and got == pytest.approx(expected, abs=1e-4)


def test_streaming_reaches_its_last_frame():
    assert "frame 11: deviation 0." in output_of("streaming_video")
