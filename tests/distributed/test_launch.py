import os

import pytest
import torch

from tests.launching import torchrun

# Many ranks are slow on a few cores, so on the CPU these launches leave out what smaller ones cover.
NOT_ON_CPU = {
    6: "not (test_random or any_length or any_head_count or subset or pipelined_waves or test_layouts)",
    8: "test_agreement or other_dtypes or (every_backend and reference)",
}


@pytest.mark.parametrize("ranks", [1, 2, 3, 4, 6, 8])
def test_suite_under_torchrun(ranks):
    arguments, env = ["-q", "-x", "-p", "no:cacheprovider", "tests/distributed"], None
    if ranks in NOT_ON_CPU and not torch.cuda.is_available():
        arguments += ["-k", f"not ({NOT_ON_CPU[ranks]})"]
        env = {"SP_ATTN_RANDOM_CASES": "20", **os.environ}
    result = torchrun(ranks, "-m", "pytest", *arguments, timeout=900, env=env)
    assert result.returncode == 0, result.stdout[-8000:]
    assert result.stdout.count(" passed") == ranks
