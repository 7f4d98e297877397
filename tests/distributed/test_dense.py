"""Full and causal attention, forward and backward, against float64 and single-device SDPA."""

import copy
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

from sp_attn import Layout, SPAttention
from tests import oracle
from tests.distributed.harness import (
    ON_GPU,
    RANK,
    SIZE,
    Case,
    assert_values,
    available_backends,
    check,
    counting_inputs,
    every_strategy,
    forced_grain,
    needs_ranks,
    several_ranks,
)

# On a GPU the shapes below run on each of the two main kernels.
main_backends = pytest.mark.parametrize(
    "backend", [name for name in available_backends() if name in ("fa3", "cudnn")] or ["auto"]
)


@pytest.mark.parametrize("backend", available_backends())
@every_strategy
@pytest.mark.parametrize("causal", [False, True], ids=["full", "causal"])
def test_every_backend(device, backend, strategy, causal):
    layout = (Layout.zigzag if causal else Layout.contiguous)(48 * SIZE)
    check(Case(layout, {"backend": backend, "causal": causal, **strategy}, heads=(8, 2)), device)


@main_backends
@every_strategy
@pytest.mark.parametrize("length", [1, max(SIZE - 1, 2), 101])
def test_any_length(device, backend, strategy, length):
    check(Case(Layout.zigzag(length), {"backend": backend, "causal": True, **strategy}, batch=2), device)


@main_backends
@every_strategy
@pytest.mark.parametrize("heads", [(9, 3), (2, 2), (5, 1)], ids=str)
def test_any_head_count(device, backend, strategy, heads):
    grain = (heads[0], True) if heads != (5, 1) else None
    check(Case(Layout.contiguous(8 * SIZE), {"backend": backend, **strategy}, heads=heads, grain=grain), device)


@main_backends
@pytest.mark.parametrize("heads_per_wave", [1, 2, 4])
def test_pipelined_waves(device, backend, heads_per_wave):
    options = {"backend": backend, "strategy": "ulysses", "causal": True}
    check(Case(Layout.zigzag(70), options, heads=(4 * SIZE, 2 * SIZE), grain=(heads_per_wave, True)), device)


@several_ranks
@pytest.mark.parametrize("dout_by_head", [(1, 1, 1, 1, 256), (256, 1, 1, 1, 1), (3, 256)], ids=str)
def test_waves_that_share_kv_round_their_gradient_once(device, dout_by_head):
    """Each head adds its dout to dv, and in bf16 256 + 1 is 256."""
    layout = Layout.contiguous(8)
    q, k, v = (layout.shard(x).bfloat16() for x in counting_inputs(8, device, (len(dout_by_head) * SIZE, SIZE)))
    with forced_grain(1, False):
        out = SPAttention(strategy="ulysses")(q, k, v.requires_grad_(), layout)
    out.backward(out.new_tensor(dout_by_head).repeat(SIZE)[:, None].expand_as(out))
    assert torch.equal(v.grad, torch.full_like(v, sum(dout_by_head)))


@pytest.mark.parametrize("strategy", ["ring", "gather"])
def test_waves_of_kv_heads_without_a_head_exchange(device, strategy):
    check(
        Case(Layout.zigzag(48 * SIZE), {"strategy": strategy, "causal": True}, heads=(12, 3), grain=(4, True)), device
    )


@every_strategy
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32 if ON_GPU else torch.bfloat16], ids=str)
def test_other_dtypes(device, strategy, dtype):
    options = {"causal": True, "softmax_scale": 0.11, **strategy}
    check(Case(Layout.zigzag(48 * SIZE), options, heads=(8, 2), dtype=dtype), device)


def test_float64(device):
    options = {"causal": True, "strategy": "ring", "backend": "reference" if ON_GPU else "auto"}
    check(Case(Layout.zigzag(37), options, dtype=torch.float64), device)


STRIDED = {
    "heads_first": lambda x: x.transpose(1, 2).contiguous().transpose(1, 2),
    "fused_projection": lambda x: torch.stack([x, x, x], 2)[:, :, 1],
    "sparse_last_dim": lambda x: torch.stack([x, x], 4)[..., 0],
    "misaligned": lambda x: torch.cat([x[..., :1], x], 3)[..., 1:],
}


@main_backends
@pytest.mark.parametrize("strategy", ["ulysses", "ring"])
@pytest.mark.parametrize("kind", STRIDED)
def test_strided_inputs(device, backend, strategy, kind):
    options = {"backend": backend, "strategy": strategy}
    check(Case(Layout.contiguous(6 * SIZE), options, batch=3, prepare=STRIDED[kind]), device)


@every_strategy
def test_lengths_are_exchanged_when_there_is_no_layout(device, strategy):
    layout = Layout.from_lengths([(5 * rank + 3) % 7 for rank in range(SIZE)])
    check(Case(layout, {"causal": True, "check": False, **strategy}, pass_layout=False), device)


def test_auto(device):
    check(Case(Layout.zigzag(48 * SIZE), {"causal": True}, heads=(8, 2)), device)


@every_strategy
def test_an_empty_batch(device, strategy):
    q = counting_inputs(4, device, batch=0)[0].requires_grad_()
    out = SPAttention(**strategy)(q, q, q)
    out.sum().backward()
    assert out.shape == q.grad.shape == q.shape


@needs_ranks(1, 2, 4, 8)
def test_error_does_not_grow_with_the_ring(device):
    case = Case(Layout.contiguous(2048 if ON_GPU else 1024), {"strategy": "ring"}, heads=(1, 1), dtype=torch.bfloat16)
    check(case, device)


@pytest.mark.skipif(not ON_GPU, reason="needs CUDA")
def test_error_does_not_grow_with_a_ring_of_8192_tokens(device):
    layout, generator = Layout.contiguous(8192), torch.Generator(device).manual_seed(0)
    q, k, v = torch.randn(3, 1, 8192, 8, 128, generator=generator, dtype=torch.bfloat16, device=device)
    out = SPAttention(strategy="ring")(*map(layout.shard, (q, k, v)), layout)[:, ::8]
    q = layout.shard(q)[:, ::8]
    visible = torch.ones(q.shape[1], 8192, dtype=torch.bool, device=device)
    exact = oracle.plain_attention(q.double(), k.double(), v.double(), visible)[0]
    assert (out - exact).norm() <= 2 * (oracle.sdpa(q, k, v, visible) - exact).norm()


@needs_ranks(3, 4, 6, 8)
def test_a_group_that_is_a_subset_of_the_world(device):
    members = [0, 2, SIZE - 1][: 2 + (SIZE > 3)]
    group, over_gloo = (dist.new_group(members, timedelta(seconds=120), backend) for backend in (None, "gloo"))
    modules = [SPAttention(group, strategy=strategy, causal=True) for strategy in ("ring", "ulysses")]
    layout = Layout.zigzag(8, group)
    q, k, v = counting_inputs(8, device)
    if RANK not in members:
        with pytest.raises(ValueError, match="not a member"):
            modules[0](q, k, v, layout)
        return
    check(Case(Layout.zigzag(29, group), {"causal": True}, group=group, host_group=over_gloo), device)
    for module in map(copy.deepcopy, modules):
        out = module(*map(layout.shard, (q, k, v)), copy.deepcopy(layout))
        assert_values(layout.gather(out), torch.arange(8)[:, None, None] / 2)
    with pytest.raises(ValueError, match="same group"):
        modules[0](q, k, v, Layout.zigzag(8))


@needs_ranks(4, 6)
def test_a_mesh_dimension_as_the_group(device):
    mesh = init_device_mesh(device.type, (2, SIZE // 2), mesh_dim_names=("sp", "dp"))
    layout = Layout.contiguous(8, mesh["sp"].get_group())
    q, k, v = map(layout.shard, counting_inputs(8, device))
    replica = mesh["dp"].get_local_rank()
    assert_values(SPAttention(mesh["sp"])(q, k, v + replica, layout), 3.5 + replica)
    with pytest.raises(ValueError, match="3-D DeviceMesh"):
        SPAttention(init_device_mesh(device.type, (1, 2, SIZE // 2)))


@several_ranks
def test_modules_of_different_shapes_interleave(device):
    """Two forwards, then both backwards, with a group of one beside them."""
    losses, values = [], []
    for length, heads, strategy in ((11, (4, 2), "ring"), (18, (3, 3), "ulysses")):
        layout = Layout.zigzag(length)
        q, k, v = map(layout.shard, counting_inputs(length, device, heads))
        values.append(v.requires_grad_())
        losses.append(SPAttention(strategy=strategy)(q, k, v, layout).sum())
    sum(losses).backward()
    for v, query_heads_per_key in zip(values, (2, 1), strict=True):
        assert_values(v.grad, query_heads_per_key)


@every_strategy
def test_many_short_documents_on_a_kernel_of_single_blocks(device, strategy):
    documents = [0, 1, 2, 2, *range(5, 32 * SIZE, 3), 32 * SIZE]
    holes = (torch.arange(32 * SIZE) % 5 > 0).unsqueeze(0)
    options = {"causal": True, "backend": "reference", **strategy}
    check(Case(Layout.zigzag(32 * SIZE), options, documents=documents, key_mask=holes), device)
