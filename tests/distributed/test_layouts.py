import random

import pytest
import torch

from sp_attn import Layout, SPAttention
from tests.distributed.harness import RANK, SIZE, several_ranks
from tests.random_cases import cuts, random_layout


@pytest.mark.parametrize("seed", range(12))
def test_gather_undoes_shard_and_sums_gradients(device, seed):
    rng = random.Random(seed)
    length = rng.choice([0, 1, rng.randint(2, 50), rng.randint(2, 50)])
    layout = random_layout(rng, length, SIZE, cuts(rng, length, 4) if seed % 2 else None)
    x = torch.arange(6.0 * length, device=device).reshape(2, 3, length).requires_grad_()
    shard = layout.shard(x, dim=-1)
    whole = layout.gather(shard, dim=2)
    (whole * x.detach()).sum().backward()
    torch.distributed.all_reduce(x.grad)
    assert torch.equal(shard, x[..., layout.positions()])
    assert torch.equal(whole, x)
    assert torch.equal(x.grad, SIZE * x)


@pytest.mark.parametrize("dtype", [torch.bool, torch.int16, torch.int64], ids=str)
def test_gather_carries_any_dtype(device, dtype):
    layout, x = Layout.zigzag(13), (torch.arange(13, device=device) % 3).to(dtype)
    assert torch.equal(layout.gather(layout.shard(x, dim=0), dim=0), x)


@pytest.mark.parametrize("length", [0, 1, 5, 37])
def test_cuts_are_those_of_tensor_split(device, length):
    tokens = torch.arange(length)
    chunks = tokens.tensor_split(2 * SIZE)
    assert torch.equal(Layout.contiguous(length).positions(), tokens.tensor_split(SIZE)[RANK])
    assert torch.equal(Layout.zigzag(length).positions(), torch.cat([chunks[RANK], chunks[-1 - RANK]]))


@several_ranks
def test_counts_that_do_not_fit_the_group_are_refused(device):
    with pytest.raises(ValueError, match=f"lengths has 1 entries, but the group has {SIZE}"):
        Layout.from_lengths([4])
    with pytest.raises(ValueError, match=rf"ulysses_degree=5 must divide the group's size, {SIZE}; use one of \[1,"):
        SPAttention(strategy="hybrid", ulysses_degree=5)
