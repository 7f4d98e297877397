import os

import pytest
import torch

from tests.launching import pytest_on

# Many ranks are slow on a few cores. So on the CPU these launches take only the tests that depend on their number.
CORE = "test_random.py or any_length or any_head_count or subset"
ON_CPU_ONLY = {
    3: f"{CORE} or test_layouts.py or test_cache.py or test_video_sparse.py or lengths_are_exchanged"
    " or test_dropout.py",
    6: CORE,
    8: f"{CORE} or test_known_failures.py or a_grid_that_does_not_divide or error_does_not_grow or inside_a_node",
}


@pytest.mark.parametrize("ranks", [1, 2, 3, 4, pytest.param(6, marks=pytest.mark.slow), 8])
def test_suite_under_torchrun(ranks):
    arguments, env = ["tests/distributed"], None
    if ranks in ON_CPU_ONLY and not torch.cuda.is_available():
        arguments += ["-k", ON_CPU_ONLY[ranks]]
        env = {"SP_ATTN_RANDOM_CASES": "20", **os.environ}
    pytest_on(ranks, *arguments, env=env)
