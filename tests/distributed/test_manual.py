"""The manual's Python code runs as it stands. The blocks of one page share their names."""

import json
import re

import pytest
import torch
import torch.distributed as dist

from tests import oracle
from tests.distributed.harness import ON_GPU, RANK, needs_ranks
from tests.project.test_docs import PAGES


def blocks_of(page):
    """On a GPU, the pages that use one. On the CPU, all but the capture of CUDA graphs."""
    blocks = re.findall(r"^```python\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)
    if ON_GPU:
        return blocks if any("torch.cuda" in block for block in blocks) else []
    return [block for block in blocks if "CUDAGraph" not in block]


def assert_is_causal_attention(out, q, k, v):
    """`q`, `k` and `v` are whole, and `out` is this rank's part of a zigzag on two ranks."""
    chunks = torch.arange(q.shape[1]).tensor_split(4)
    rows = torch.cat([chunks[RANK], chunks[3 - RANK]])
    visible = oracle.visibility(q.shape[1], k.shape[1], causal=True)
    exact = oracle.plain_attention(*(x.cpu().double() for x in (q, k, v)), visible)[0][:, rows]
    sdpa_error = oracle.sdpa(q, k, v, visible.to(q.device)).cpu()[:, rows] - exact
    oracle.assert_as_accurate("out", out, exact, sdpa_error, q.dtype, exact)


# The whole q, k and v of each page whose first block leaves causal attention on a zigzag layout in `out`.
WHOLE_INPUTS = {
    "README.md": lambda names: [names[name] for name in "qkv"],
    "interface.md": lambda names: [names["layout"].gather(names[name]) for name in "qkv"],
    "yunchang.md": lambda names: names["whole"],
}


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
    outputs = []
    try:
        for index, block in enumerate(blocks_of(page)):
            exec(compile(block, str(page), "exec"), names)
            if index == 0 and page.name in WHOLE_INPUTS:
                first_example = (names["out"], *WHOLE_INPUTS[page.name](names))
            if re.search(r"^ *out = ", block, re.MULTILINE):
                outputs.append(names["out"])
    finally:
        torch.set_default_device(None)
        names.clear()  # NCCL waits for graphs that are still alive
    # Only after the last collective, so that a failure on one rank leaves the ranks in step.
    if page.name in WHOLE_INPUTS:
        assert_is_causal_attention(*first_example)
    for out in outputs:
        assert out.isfinite().all() and out.any()
