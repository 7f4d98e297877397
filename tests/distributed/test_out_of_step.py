"""A rank that falls out of step between calls. `tests/comm/test_faults.py` has those that fail inside one."""

import pytest
import torch.distributed as dist

from sp_attn import Layout, RankMismatchError, SPAttention
from tests.distributed.harness import RANK, SIZE, assert_values, counted_bytes, counting_inputs, needs_ranks

pytestmark = needs_ranks(2, 4)
ODD_ONE = RANK == SIZE - 1


@pytest.mark.parametrize("check", [True, False])
def test_a_rank_that_skips_a_tagged_call_is_caught_at_its_next(device, check):
    """As under step caching, where one rank decides alone to reuse step 1's result."""
    attention, layout = SPAttention(strategy="ulysses", check=check), Layout.contiguous(2 * SIZE)
    inputs = [layout.shard(x) for x in counting_inputs(2 * SIZE, device)]
    with counted_bytes() as moved, pytest.raises(RankMismatchError) as raised:
        attention(*inputs, layout, tag=2 if ODD_ONE else 1)
    out = attention(*inputs, layout, tag=3)
    raised.match(f"tag: 1 on ranks? 0.*; 2 on rank {SIZE - 1}")
    assert moved["calls"] == 0
    assert_values(out, SIZE - 0.5)


def test_a_rank_that_skips_the_backward_is_caught_at_its_next_call(device):
    attention, inputs = SPAttention(strategy="ring"), [x.requires_grad_() for x in counting_inputs(2, device)]
    out = attention(*inputs)
    with counted_bytes() as moved, pytest.raises(RankMismatchError) as raised:
        attention(*inputs) if ODD_ONE else out.sum().backward()
    assert_values(attention(*inputs).detach(), 0.5)
    raised.match(f"backward of: .* on ranks? 0.*; not checked on rank {SIZE - 1}")
    assert moved["calls"] == 0


@needs_ranks(2)
def test_a_rank_that_skips_the_last_tagged_call_is_named_even_without_check(device):
    group = dist.new_group(backend="gloo")  # a timeout spoils its group, and no data will move
    attention, layout = SPAttention(group, check=False, timeout=0.5), Layout.contiguous(2 * SIZE, group)
    if not ODD_ONE:
        with pytest.raises(RankMismatchError, match="rank 1 did not arrive"):
            attention(*counting_inputs(2, device), layout, tag=1)
    dist.barrier()
