"""The yunchang layers on 4 CPU ranks, against the real yunchang and float64. `test_yunchang.py` launches this."""

import copy
import re
import types
from functools import partial
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from sp_attn import RankMismatchError
from sp_attn.bench.world import init_world
from sp_attn.integrations import yunchang as ours
from tests import oracle
from tests.distributed.harness import RANK, SIZE
from tests.distributed.wrapping import out_and_gradients
from tests.integrations import yunchang_script

pytestmark = pytest.mark.filterwarnings("ignore:with use_ulysses_low=False")
LENGTH = 24
# (Ulysses degree, ring degree, use_ulysses_low). The last two leave room for two replicas.
GRIDS = [(4, 1, True), (1, 4, True), (2, 2, True), (2, 2, False), (2, 1, True), (1, 2, False)]
every_grid = pytest.mark.parametrize("grid", GRIDS, ids=str)
both_layouts = pytest.mark.parametrize("kind", ["basic", "zigzag"])
every_layout = pytest.mark.parametrize("kind", ["basic", "zigzag", "strip"])


@pytest.fixture(scope="module", autouse=True)
def world():
    init_world(timeout_s=60)
    yield
    dist.barrier()
    dist.destroy_process_group()


@pytest.fixture(scope="module")
def moved_script():
    source = Path(yunchang_script.__file__).read_text()
    script = types.ModuleType("moved_script")
    exec(re.sub(r"(?m)^from yunchang", "from sp_attn.integrations.yunchang", source), vars(script))
    assert script.LongContextAttention is ours.LongContextAttention
    return script


def draw(grid=(SIZE, 1), heads=(4, 4), keys=LENGTH):
    """q, k, v and dout. Each replica has its own."""
    generator = torch.Generator().manual_seed(RANK // (grid[0] * grid[1]))
    shapes = [(LENGTH, heads[0]), (keys, heads[1]), (keys, heads[1]), (LENGTH, heads[0])]
    return [torch.randn(2, *shape, 16, generator=generator) for shape in shapes]


def arrange(grid, kind):
    """Returns the function that cuts this rank's shard."""
    ulysses, ring, low = grid
    ours.set_seq_parallel_pg(ulysses, ring, RANK, SIZE, low)
    degree = ulysses * ring
    return partial(ours.EXTRACT_FUNC_DICT[kind], rank=RANK % degree, world_size=degree, rd=ring, ud=ulysses)


def in_float64(whole, causal=False, window_size=(-1, -1), softmax_scale=None, softcap=0.0):
    """out, dq, dk and dv of the whole sequence."""
    visible = oracle.visibility(whole[0].shape[1], whole[1].shape[1], causal, window_size)
    attention = partial(oracle.plain_attention, visible=visible, scale=softmax_scale, softcap=softcap)
    return out_and_gradients(lambda *qkv: attention(*qkv)[0], *(x.double() for x in whole))


def assert_close(got, expected):
    torch.testing.assert_close(got, expected, rtol=0, atol=1e-5, check_dtype=False)


@every_grid
@pytest.mark.parametrize(("kind", "causal"), [("basic", False), ("basic", True), ("zigzag", True)])
def test_a_script_gives_the_same_with_only_its_imports_changed(moved_script, grid, kind, causal):
    """yunchang's flash kernel is CUDA's; given PyTorch's for the CPU in its place, its rings run and are right."""
    whole, options = draw(grid), {"causal": causal, "softmax_scale": 0.3}
    kernel = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
    with mock.patch("yunchang.kernels.attention._scaled_dot_product_flash_attention", kernel):
        their_shards, their_out = yunchang_script.attend(whole[:3], *grid, kind, "torch_flash", **options)
    shards, out = moved_script.attend(whole[:3], *grid, kind, "torch_flash", **options)
    exact = arrange(grid, kind)(in_float64(whole, **options)[0])
    their_error = (their_out - exact).abs().max()
    dist.all_reduce(their_error, dist.ReduceOp.MAX)

    torch.testing.assert_close(shards, their_shards, rtol=0, atol=0)
    assert_close(out, exact)
    if (grid, kind, causal) == ((2, 2, False), "basic", True):  # its layer and extract function order ranks differently
        assert their_error > 0.1
    else:
        assert_close(out, their_out)


@both_layouts
def test_the_script_against_an_untouched_yunchang(moved_script, kind):
    """Plain maths under Ulysses alone is all that it gets right on a CPU."""
    arguments = draw()[:3], SIZE, 1, True, kind, "torch_math"
    assert_close(moved_script.attend(*arguments, causal=True), yunchang_script.attend(*arguments, causal=True))


@every_grid
@every_layout
def test_gradients_windows_softcap_and_any_heads(grid, kind):
    whole, cut = draw(grid, heads=(6, 3)), arrange(grid, kind)
    layer = copy.deepcopy(ours.LongContextAttention(ring_impl_type=kind, use_pack_qkv=True, use_sync=True))
    calls = [{"causal": True}, {"window_size": [5, 2], "softcap": 2.0}]
    results = [out_and_gradients(layer, *map(cut, whole), deterministic=True, **options) for options in calls]
    for got, options in zip(results, calls, strict=True):
        assert_close(got, [cut(x) for x in in_float64(whole, **options)])


@pytest.mark.parametrize(("low", "partner"), [(True, RANK ^ 1), (False, RANK ^ 2)])
def test_heads_are_exchanged_among_the_ranks_that_yunchang_pairs(low, partner):
    cut = arrange((2, 2, low), "zigzag")
    with mock.patch.object(dist, "batch_isend_irecv", wraps=dist.batch_isend_irecv) as exchange:
        ours.LongContextAttention(ring_impl_type="zigzag")(*map(cut, draw()[:3]))
    (first,) = exchange.call_args_list[0].args
    assert {operation.peer for operation in first} == {partner}


@both_layouts
def test_a_pytorch_that_sorts_every_group_gives_the_same_and_says_so(kind):
    new_group = dist.new_group
    with (
        mock.patch.object(dist, "new_group", lambda ranks, timeout: new_group(ranks, timeout)),
        pytest.warns(UserWarning, match="sorts a group's ranks"),
    ):
        cut = arrange((2, 2, False), kind)
    whole = draw()
    out = ours.LongContextAttention(ring_impl_type=kind)(*map(cut, whole[:3]), causal=True)
    assert_close(out, cut(in_float64(whole, causal=True)[0]))


def test_the_order_that_differs_from_yunchangs_layer_is_pointed_out():
    cut = arrange((2, 2, False), "basic")
    with pytest.warns(UserWarning, match="rank i must hold chunk i"):
        ours.LongContextAttention()(*map(cut, draw()[:3]), causal=True)


@every_grid
def test_the_process_groups_are_yunchangs(grid):
    import yunchang

    arrange(grid, "basic")
    yunchang.set_seq_parallel_pg(*grid[:2], RANK, SIZE, grid[2])
    for name in ("ULYSSES_PG", "RING_PG"):
        groups = getattr(ours.PROCESS_GROUP, name), getattr(yunchang.globals.PROCESS_GROUP, name)
        assert dist.get_process_group_ranks(groups[0]) == dist.get_process_group_ranks(groups[1])


@every_layout
def test_the_ring_functions_on_the_ring_group(kind):
    grid = (1, 2, True)
    whole, cut = draw(grid), arrange(grid, kind)
    options = {"causal": True, "softcap": 2.0}
    function = partial(ours.RING_IMPL_DICT[kind], group=ours.PROCESS_GROUP.RING_PG, attn_type=ours.AttnType.TORCH_MATH)
    got = out_and_gradients(function, *map(cut, whole), **options)
    assert_close(got, [cut(x) for x in in_float64(whole, **options)])


def test_the_async_layer_returns_the_output_alone_as_yunchangs_does():
    whole, cut = draw(), arrange((2, 2, True), "zigzag")
    layer = ours.AsyncLongContextAttention(ring_impl_type="zigzag")
    out = layer(*map(cut, whole[:3]), causal=True, return_attn_probs=True)
    assert_close(out, cut(in_float64(whole, causal=True)[0]))


@every_layout
def test_the_packed_layer(kind):
    whole, cut = draw(), arrange((2, 2, True), kind)
    qkv = cut(torch.stack(whole[:3], 2)).requires_grad_()
    out = ours.LongContextAttentionQKVPacked(ring_impl_type=kind)(qkv, 0.0, 0.2, True, (7, 0), 3.0)
    out.backward(cut(whole[3]))
    assert_close([out, *qkv.grad.unbind(2)], [cut(x) for x in in_float64(whole, True, (7, 0), 0.2, 3.0)])


@pytest.mark.parametrize("size", [2, 4])
def test_the_ulysses_layer_with_keys_of_another_length(size):
    group = None if size == SIZE else dist.new_subgroups(size)[0]
    whole, cut = draw((size, 1), keys=40), lambda x: x.chunk(size, 1)[RANK % size]
    got = out_and_gradients(ours.UlyssesAttention(group), *map(cut, whole), causal=True)
    assert_close(got, [cut(x) for x in in_float64(whole, causal=True)])


def test_one_ranks_mistake_in_the_set_up_is_raised_on_all():
    """The others would wait for it in `new_group`."""
    odd_one = RANK == SIZE - 1
    with pytest.raises(ValueError if odd_one else RankMismatchError, match="default process group's"):
        ours.set_seq_parallel_pg(2, 1, 0 if odd_one else RANK, SIZE)
    with pytest.raises(RankMismatchError, match="sp_ulysses_degree: 2 on ranks 0, 1, 2; 4 on rank 3"):
        ours.set_seq_parallel_pg(4 if odd_one else 2, 1, RANK, SIZE)


@pytest.mark.parametrize(
    ("tokens", "options", "error", "message"),
    [
        (6, {"dropout_p": 0.1}, RankMismatchError, "dropout_p"),
        (6, {"softcap": -1}, ValueError, "softcap"),
        (6, {"causal": True}, RankMismatchError, "causal: False on ranks 0, 1, 2"),
        (5, {}, ValueError, "8 chunks both divide"),
        (8, {}, RankMismatchError, "layout: 24 tokens"),
    ],
)
def test_one_ranks_mistake_is_raised_on_all(tokens, options, error, message):
    arrange((1, 4, True), "zigzag")
    layer, odd_one = ours.LongContextAttention(ring_impl_type="zigzag"), RANK == SIZE - 1
    x = torch.ones(1, tokens if odd_one else 6, 1, 16)
    with pytest.raises(error if odd_one else RankMismatchError, match=message):
        layer(x, x, x, **options if odd_one else {})
    assert_close(layer(*torch.ones(3, 1, 6, 1, 16)), torch.ones(1, 6, 1, 16))
