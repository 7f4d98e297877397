"""Calls too large for a CPU, checked on sampled rows: torchrun --nproc-per-node 2 -m pytest tests/large_ranks.py"""

import pytest
import torch
import torch.distributed as dist

from sp_attn import Layout, SPAttention
from sp_attn.bench.world import init_world
from tests import oracle
from tests.distributed.harness import DTYPE, HEAD_DIM, ON_GPU, SIZE

pytestmark = pytest.mark.skipif(not ON_GPU, reason="needs CUDA")


@pytest.fixture(scope="module")
def device():
    yield init_world(timeout_s=300)
    dist.barrier()
    dist.destroy_process_group()


def head_of(tensor, head, tokens, device):
    """One head of q, k or v (0, 1 or 2) for the whole sequence, which any rank can draw again."""
    generator = torch.Generator(device).manual_seed(3 * head + tensor)
    return torch.randn(1, tokens, 1, HEAD_DIM, generator=generator, dtype=DTYPE, device=device)


def shards(layout, heads, kv_heads, device):
    tensors = []
    for tensor, count in enumerate((heads, kv_heads, kv_heads)):
        tensors.append(x := torch.empty(1, len(layout.positions()), count, HEAD_DIM, dtype=DTYPE, device=device))
        for head in range(count):
            x[:, :, head : head + 1] = layout.shard(head_of(tensor, head, layout.seq_len, device))
    return tensors


def assert_sampled_rows(out, layout, kv_heads, starts):
    """Of causal attention, in which the query at position p sees the keys from `starts(p)` on."""
    positions, heads, where = layout.positions(), out.shape[2], out.device
    rows = torch.cat([torch.linspace(0, len(positions) - 1, 29, dtype=torch.float64).long(), torch.tensor([-2, 1])])
    queries, keys = positions[rows].to(where).unsqueeze(1), torch.arange(layout.seq_len, device=where)
    visible = (keys <= queries) & (keys >= starts(queries))
    for head in (0, heads // 2, heads - 1):
        q = head_of(0, head, layout.seq_len, where)[:, queries.squeeze(1)]
        k, v = (head_of(tensor, head // (heads // kv_heads), layout.seq_len, where) for tensor in (1, 2))
        exact = oracle.plain_attention(q.double(), k.double(), v.double(), visible)[0].cpu()
        fused, got = oracle.sdpa(q, k, v, visible).cpu(), out[:, rows, head : head + 1]
        for part in torch.arange(len(rows)).split(4):  # early rows are far larger than late ones, and would hide them
            right = exact[:, part]
            oracle.assert_as_accurate(f"head {head}", got[:, part], right, fused[:, part] - right, DTYPE, right)


def test_a_causal_ring_of_a_million_tokens(device):
    layout = Layout.zigzag(2**20)
    out = SPAttention(strategy="ring", causal=True)(*shards(layout, 2, 1, device), layout)
    assert dist.get_backend() == "nccl"
    assert_sampled_rows(out, layout, 1, torch.zeros_like)


@pytest.mark.parametrize("strategy", ["ring", "ulysses"])
def test_tensors_of_more_than_2_to_the_31_elements(device, strategy):
    """One rank holds nearly all tokens: ranks that share a GPU could not all hold that many."""
    rows, heads, kv_heads, document = 2**18 + 512, 64, 8, 3000
    layout = Layout.from_lengths([rows] + [700] * (SIZE - 1))
    q, k, v = shards(layout, heads, kv_heads, device)
    boundaries = [*range(0, layout.seq_len, document), layout.seq_len]
    out = SPAttention(strategy=strategy, causal=True)(q, k, v, layout, cu_seqlens=boundaries)
    assert dist.get_rank() > 0 or min(q.numel(), out.numel()) > 2**31
    assert_sampled_rows(out, layout, kv_heads, lambda position: position // document * document)
