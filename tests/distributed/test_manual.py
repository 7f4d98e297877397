"""The manual's Python code runs as it stands. The blocks of one page share their names."""

import json
import re

import pytest
import torch
import torch.distributed as dist

from tests.distributed.harness import ON_GPU, needs_ranks
from tests.project.test_structure import PAGES


def blocks_of(page):
    """On a GPU, the pages that use one. On the CPU, all but the capture of CUDA graphs."""
    blocks = re.findall(r"^```python\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)
    if ON_GPU:
        return blocks if any("torch.cuda" in block for block in blocks) else []
    return [block for block in blocks if "CUDAGraph" not in block]


@pytest.fixture
def users_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    link = {"latency": 1e-5, "bandwidth": 1e11}
    (tmp_path / "links.json").write_text(json.dumps({"version": 1, "intra": link, "inter": link, "ranks_per_node": 8}))
    (folder := tmp_path / "path/to/pipeline/transformer").mkdir(parents=True)
    section = {"threshold_scale_factor": {"prefill": {"a": 7.93, "b": 8.61}}}
    (folder / "config.json").write_text(json.dumps({"sparse_attention_config": section}))


@needs_ranks(2)
@pytest.mark.parametrize("page", list(filter(blocks_of, PAGES)), ids=lambda page: page.name)
def test_a_pages_code_runs(device, users_files, monkeypatch, page):
    for name in ("init_process_group", "destroy_process_group"):  # the launch has one for all pages
        monkeypatch.setattr(dist, name, lambda *_, **__: None)
    names = {"__name__": "__main__"}
    try:
        for block in blocks_of(page):
            exec(compile(block, str(page), "exec"), names)
    finally:
        torch.set_default_device(None)
        results = [names.get("out")]
        names.clear()  # NCCL waits for graphs that are still alive
    assert all(x.isfinite().all() for x in results if isinstance(x, torch.Tensor))
