import random

import pytest
import torch
import torch.distributed as dist
from torch.utils.checkpoint import checkpoint

from sp_attn import Layout, RankMismatchError, UnsupportedError, map_heads
from tests.distributed.harness import RANK, SIZE, several_ranks
from tests.random_cases import HEAD_COUNTS, cuts, random_layout


def linear_attention(q, k, v, weight):
    """Grouped heads, a tensor without a head dim, and a result that depends on the order of all earlier tokens."""
    repeats = q.shape[2] // k.shape[2]
    memory = torch.einsum("bthk,bthv->bthkv", k, v).cumsum(1).repeat_interleave(repeats, 2)
    return torch.einsum("bthk,bthkv->bthv", q, memory) * weight.cumsum(1).unsqueeze(3)


def draw(device, *shapes):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(s, generator=generator, dtype=torch.float64).to(device).requires_grad_() for s in shapes]


def summed(tensors):
    for x in tensors:
        dist.all_reduce(x)
    return tensors


@pytest.mark.parametrize("seed", range(len(HEAD_COUNTS) * 2))
def test_any_head_count_and_layout_gives_the_result_of_one_device(device, seed):
    rng = random.Random(seed)
    heads, kv_heads = HEAD_COUNTS[seed // 2]
    length = rng.choice([0, 1, *[rng.randint(2, 40)] * 5])
    layout = random_layout(rng, length, SIZE, cuts(rng, length, 4) if seed % 3 else None)
    shapes = [(2, length, *rest) for rest in ((heads, 3), (kv_heads, 3), (kv_heads, 5), (heads,))]
    wholes, seen = draw(device, *shapes), torch.zeros(1, device=device)

    def counted(*tensors):
        seen.fill_(tensors[0].shape[2])
        return linear_attention(*tensors)

    def sharded(*tensors):
        return map_heads(counted, tensors, layout)

    shards = [layout.shard(x) for x in wholes]
    out = checkpoint(sharded, *shards, use_reentrant=False) if seed % 2 else sharded(*shards)
    got = summed(torch.autograd.grad(layout.gather(out).square().sum() / SIZE, wholes))
    summed([seen])

    expected = linear_attention(*wholes)
    torch.testing.assert_close(out, layout.shard(expected))
    torch.testing.assert_close(got, torch.autograd.grad(expected.square().sum(), wholes))
    assert seen == heads, "each head is computed once"


@pytest.mark.parametrize("heads", [1, 5])
def test_a_tuple_of_other_shapes_and_dtypes_with_unused_parts(device, heads):
    layout = Layout.zigzag(11)
    x, unused, scale = draw(device, (1, 11, heads, 4), (1, 11, heads), ())

    def function(x, _):
        return (scale * x.cumsum(1)).repeat_interleave(2, 2), x.flip(1).argmax(3), x.flip(1).float()

    out = map_heads(function, [layout.shard(x), layout.shard(unused)], layout)
    out[0].mul_(1)  # the caller may edit it
    (out[0].sum() + (out[2].sum() if RANK == 0 else 0)).backward()
    got = summed([x.grad, torch.zeros_like(scale) if scale.grad is None else scale.grad])

    expected = function(x, unused)
    positions = layout.positions().to(device)
    on_first_rank = summed([torch.zeros(11, device=device).index_fill(0, positions, RANK == 0)])[0].bool()
    loss = expected[0].sum() + expected[2][:, on_first_rank].sum()
    torch.testing.assert_close(out, tuple(layout.shard(y) for y in expected))
    torch.testing.assert_close(got, torch.autograd.grad(loss, (x, scale)))
    assert not out[1].requires_grad


def shard_of(layout, device, heads=SIZE, **options):
    return layout.shard(torch.ones(1, layout.seq_len, heads, 2, device=device, **options))


@several_ranks
@pytest.mark.parametrize(
    ("difference", "named"),
    [
        ({"layout": Layout.zigzag}, "layout: 48 tokens"),
        ({"heads": SIZE + 1}, r"shape of tensors\[0\]"),
        ({"dtype": torch.float64}, r"dtype of tensors\[0\]"),
        ({"requires_grad": True}, r"requires_grad of tensors\[0\]"),
        ({"function": lambda x: x[..., :1]}, r"result: .*later_dimensions=\[1\]"),
        ({"function": lambda x: (x, x)}, "result: a tuple"),
    ],
)
def test_ranks_that_disagree_all_raise(device, difference, named):
    options = dict(difference) if RANK == 0 else {}
    layout, function = options.pop("layout", Layout.contiguous)(48), options.pop("function", torch.neg)
    with pytest.raises(RankMismatchError, match=named):
        map_heads(function, [shard_of(layout, device, **options)], layout)
    layout = Layout.zigzag(48)
    assert (map_heads(torch.neg, [shard_of(layout, device)], layout) == -1).all()


@pytest.mark.parametrize("heads", [1, SIZE], ids=["idle ranks", "all busy"])
@pytest.mark.parametrize(
    ("fault", "error", "named"),
    [
        ({"function": lambda x: 1 / 0}, ZeroDivisionError, "division by zero"),
        ({"function": lambda x: x.sum(1)}, ValueError, r"must return \[batch, tokens, heads"),
        ({"function": lambda x: None}, TypeError, "must return a tensor"),
        ({"function": None}, TypeError, "must be callable"),
        ({"tensors": torch.ones(1, 1, 1)}, TypeError, "a list or tuple"),
        ({"tensors": [torch.ones(1, 99, 1)]}, ValueError, "tokens that this rank holds"),
        ({"layout": None}, TypeError, "must be a Layout"),
    ],
)
def test_an_error_on_one_rank_reaches_all(device, heads, fault, error, named):
    layout = Layout.zigzag(16)
    arguments = {"function": torch.neg, "tensors": [shard_of(layout, device, heads)], "layout": layout}
    with pytest.raises(error if RANK == 0 else RankMismatchError, match=named):
        map_heads(**arguments | (fault if RANK == 0 else {}))


@several_ranks
def test_backwards_in_different_orders_and_second_derivatives_are_refused(device):
    layout = Layout.zigzag(16)
    x = shard_of(layout, device, requires_grad=True)
    losses = [map_heads(torch.sin, [x], layout).sum() for _ in range(3)]
    with pytest.raises(RankMismatchError, match="backward of"):
        losses[RANK == 0].backward()
    with pytest.raises(UnsupportedError, match="second derivative"):
        torch.autograd.grad(losses[2], x, create_graph=True)
