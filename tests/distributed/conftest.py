"""These tests run on every rank of a torchrun launch. Plain pytest collects `test_launch.py`, which starts those."""

import os

import pytest
import torch.distributed as dist

from sp_attn.bench.world import init_world

UNDER_TORCHRUN = "TORCHELASTIC_RUN_ID" in os.environ


def pytest_ignore_collect(collection_path):
    if collection_path.name.startswith("test_") and (collection_path.name == "test_launch.py") == UNDER_TORCHRUN:
        return True
    return None


@pytest.fixture(scope="package")
def device():
    """Joins the process group."""
    yield init_world(timeout_s=180)
    dist.barrier()
    dist.destroy_process_group()
