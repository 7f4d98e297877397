"""Video Sparse Attention on one device against float64.

The Triton kernels run on the GPU if there is one, otherwise in Triton's interpreter.
"""

import math
from functools import partial
from importlib.util import find_spec

import pytest
import torch

from sp_attn.features.video_sparse import VideoSparse, function, video_sparse_attn
from sp_attn.features.video_sparse.paths import sparse_attention
from sp_attn.features.video_sparse.raster import RasterKernel
from sp_attn.kernels.tables import PerStream
from tests import sparse_oracle as oracle

# The interpreter computes with NumPy, which warns about lanes that the kernels go on to mask.
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore:Conversion of an array")

ON_GPU = torch.cuda.is_available()
CPU = torch.device("cpu")
DEVICE = torch.device("cuda", 0) if ON_GPU else CPU
HALF = torch.bfloat16 if ON_GPU else torch.float16  # the interpreter cannot multiply bf16
SMALL, LARGE = (4, 4, 4), (4, 8, 8)
needs_gpu = pytest.mark.skipif(not ON_GPU, reason="needs a GPU")
needs_triton = pytest.mark.skipif(not find_spec("triton"), reason="needs Triton")


@pytest.fixture(params=["plain", pytest.param("triton", marks=needs_triton)])
def use_triton(request):
    return request.param == "triton"


def interpreted_attention(*sizes):
    return PerStream(partial(sparse_attention, *sizes, use_triton=True), CPU)


@pytest.fixture
def device(use_triton, monkeypatch):
    """Where `video_sparse_attn` takes the path under test."""
    if use_triton and not ON_GPU:
        monkeypatch.setattr(function, "_attention", interpreted_attention)
    return DEVICE if use_triton else CPU


def random_inputs(rows, keys, device, dtype=HALF, dim=128, heads=(1, 1), batch=1, gated=True):
    """q, k, v, gate and dout, each [batch, tokens, heads, dim]."""
    generator = torch.Generator().manual_seed(0)
    of_q, of_k = (batch, rows, heads[0], dim), (batch, keys, heads[1], dim)
    q, k, v, gate, dout = (
        torch.randn(shape, generator=generator).to(device, dtype) for shape in (of_q, of_k, of_k, of_q, of_q)
    )
    return [q, k, v, gate if gated else None, dout]


def run_tiled(inputs, q_sizes, k_sizes, topk, tile, attention=video_sparse_attn):
    """The output and the gradients, in the layout of the inputs."""
    *leaves, dout = (None if x is None else x.transpose(1, 2).contiguous().requires_grad_() for x in inputs)
    sizes = (torch.as_tensor(x, device=dout.device) for x in (k_sizes, q_sizes))
    out = attention(*leaves[:3], *sizes, topk, tile, leaves[3])
    out.backward(dout.detach())
    return [None if x is None else x.transpose(1, 2) for x in (out.detach(), *(getattr(x, "grad", x) for x in leaves))]


def run_raster(kernel, q, k, v, gate, dout):
    out, fine, lse = kernel.forward(q, k, v, gate)
    return out, *kernel.backward(dout, q, k, v, gate, fine, lse)


def tiles_and_choice(inputs, q_sizes, k_sizes, topk, tile):
    tiles = [oracle.packed_tiles(sizes, math.prod(tile)) for sizes in (q_sizes, k_sizes)]
    return *tiles, oracle.best_tiles(oracle.tile_scores(*inputs[:2], *tiles), topk)


def padding(sizes, tile, device):
    """Bool [slots, 1, 1]."""
    return (torch.arange(math.prod(tile)) >= torch.tensor(sizes)[:, None]).view(-1, 1, 1).to(device)


TILED = {  # tile, sizes of query tiles and of key tiles, top-k, and arguments of `random_inputs`
    "64 slots": (SMALL, [64, 1, 40], [64, 17, 64, 1, 64], 3, {"heads": (2, 2), "batch": 2}),
    "256 slots": (LARGE, [256, 70], [256, 24, 129, 192], 2, {}),
    "64 slots, dim 64, fp16": (SMALL, [63, 64], [5, 9, 33], 2, {"dim": 64, "dtype": torch.float16}),
    "256 slots, dim 64, no gate": (LARGE, [130], [200, 256, 3], 2, {"dim": 64, "gated": False}),
    "256 slots, fp16": (LARGE, [65], [256, 100], 1, {"dtype": torch.float16}),
    "top-k above the tile count": (SMALL, [64], [64, 30], 9, {}),
}


@pytest.mark.parametrize("case", TILED.values(), ids=TILED)
def test_tiled_tensors_with_junk_in_their_padding(device, case):
    tile, q_sizes, k_sizes, topk, options = case
    q_padding, k_padding = padding(q_sizes, tile, device), padding(k_sizes, tile, device)
    inputs = random_inputs(len(q_padding), len(k_padding), device, **options)
    paddings = q_padding, k_padding, k_padding, q_padding, q_padding
    junk = torch.tensor([torch.nan, torch.inf, -6e4, 1.0]).repeat(inputs[0].shape[3] // 4).to(inputs[0])
    spoilt = [None if x is None else torch.where(where, junk, x) for x, where in zip(inputs, paddings, strict=True)]

    results = run_tiled(spoilt, q_sizes, k_sizes, topk, tile)

    oracle.assert_accurate(results, inputs, *tiles_and_choice(inputs, q_sizes, k_sizes, topk, tile))
    for result, where in zip(results, (q_padding, *paddings[:4]), strict=True):
        assert result is None or not result.masked_select(where).any()


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16], ids=str)
def test_the_cpu_takes_any_dtype_and_head_dim(dtype):
    inputs = random_inputs(128, 192, CPU, dtype, dim=10, heads=(2, 2))
    arguments = [64, 20], [7, 64, 50], 2, SMALL
    oracle.assert_accurate(run_tiled(inputs, *arguments), inputs, *tiles_and_choice(inputs, *arguments))


def test_the_cpu_follows_autocast_and_runs_inside_compiled_code():
    inputs, arguments = random_inputs(128, 192, CPU, torch.bfloat16, dim=8), ([64, 20], [7, 64, 50], 2, SMALL)
    with torch.autocast("cpu", torch.bfloat16):
        compiled = torch.compile(lambda *tensors: video_sparse_attn(*tensors) * 1, backend="eager")
        out, *gradients = run_tiled([x.float() for x in inputs[:2]] + inputs[2:], *arguments, compiled)
    assert out.dtype == torch.bfloat16
    results = [out, *(x.bfloat16() for x in gradients)]
    oracle.assert_accurate(results, inputs, *tiles_and_choice(inputs, *arguments))


def test_a_scaled_loss_does_not_overflow_in_a_tiles_sum(device):
    inputs, arguments = random_inputs(256, 512, device, torch.float16, gated=False), ([256], [256, 200], 1, LARGE)
    out, *gradients, _ = run_tiled([*inputs[:4], inputs[4].fill_(1) * 256], *arguments)
    results = [out, *(x / 256 for x in gradients), None]
    oracle.assert_accurate(results, inputs, *tiles_and_choice(inputs, *arguments))


@pytest.mark.parametrize("key_tiles", [8, 12])
def test_the_behaviour_that_fastvideo_requires(key_tiles):
    inputs = random_inputs(8 * 256, key_tiles * 256, DEVICE, torch.bfloat16, heads=(8, 8), gated=False)
    q, k, v = (x.transpose(1, 2) for x in inputs[:3])
    sizes = torch.full((key_tiles,), 256), torch.full((8,), 256)
    out = video_sparse_attn(q, k, v, *sizes, 2, block_size=LARGE).transpose(1, 2)

    choice = tiles_and_choice(inputs, [256] * 8, [256] * key_tiles, 2, LARGE)
    reference = oracle.sparse_attention(*(x.float() for x in inputs[:3]), None, *choice)
    error = (out - reference).abs()
    assert out.isfinite().all()
    assert error.mean() < 5e-2 and error.max() / (reference.abs().mean() + 1e-6) < 2.0
    assert error.mean() < 1e-2 * reference.abs().mean()  # FastVideo's bounds would pass a lost coarse branch


def test_ties_go_to_the_lowest_index(device):
    inputs = q, k, *_ = random_inputs(64, 6 * 64, device)
    q.abs_()
    # Tile 4 scores best, and 1, 3 and 5 tie. Tile 5 is ahead by less than a score's rounding.
    for tile, level in enumerate([-1.0, 1.0, 0.5, 1.0, 2.0, 1.0]):
        k[:, 64 * tile : 64 * tile + 64] = level
    k[:, 5 * 64 :, :, 0] += 2**-7
    scores = oracle.tile_scores(q, k, oracle.packed_tiles([64], 64), oracle.packed_tiles([64] * 6, 64))
    assert scores[..., 5] == scores[..., 1]

    inputs[3].zero_()  # with the coarse branch off, only kept tiles get a gradient
    dv = run_tiled(inputs, [64], [64] * 6, 3, SMALL)[3]
    assert dv.reshape(6, -1).any(1).tolist() == [False, True, False, True, True, False]


def test_padding_gets_no_weight_when_all_logits_are_far_below_zero(device):
    inputs = q, k, *_ = random_inputs(64, 128, device)
    q[..., 0], k[..., 0] = 40, -40
    arguments = [50], [64, 10], 2, SMALL
    oracle.assert_accurate(run_tiled(inputs, *arguments), inputs, *tiles_and_choice(inputs, *arguments))


def test_a_late_tile_may_outweigh_all_others(device):
    q, k, v, gate, _ = random_inputs(64, 192, device)
    q[..., 0], k[:, 150] = 8, 0
    k[:, 150, :, 0] = 400
    tensors = (x.transpose(1, 2) for x in (q, k, v))
    sizes = torch.tensor([64, 20, 64]), torch.tensor([64])
    out = video_sparse_attn(*tensors, *sizes, 3, SMALL, gate.zero_().transpose(1, 2))
    assert torch.equal(out[0, 0], v[0, 150].expand(64, -1))


def test_odd_strides_change_nothing(device):
    inputs = random_inputs(64, 128, device)
    expected = run_tiled(inputs, [64], [64, 9], 1, SMALL)

    def with_odd_strides(q, k, v, *rest):
        return video_sparse_attn(q.mT.contiguous().mT, torch.nn.functional.pad(k, (1, 0))[..., 1:], v, *rest).mul_(1)

    assert all(map(torch.equal, run_tiled(inputs, [64], [64, 9], 1, SMALL, with_odd_strides), expected))


RASTER = {  # settings, scale, and arguments of `random_inputs`
    "grouped heads": (VideoSparse((5, 4, 6), SMALL, topk=2), 0.1, {"heads": (4, 2)}),
    "256 slots, no gate": (VideoSparse((5, 8, 10), sparsity=0.5), 0.05, {"heads": (2, 1), "gated": False}),
    "one token": (VideoSparse((1, 1, 1), SMALL, topk=1), 0.1, {"batch": 2}),
}


@pytest.mark.parametrize("case", RASTER.values(), ids=RASTER)
def test_raster_order_through_views_of_one_message(use_triton, case):
    sparse, scale, options = case
    inputs = random_inputs(sparse.tokens, sparse.tokens, DEVICE, **options)
    present = [x for x in inputs if x is not None]
    message = torch.cat(present, 2).transpose(0, 1).contiguous()  # [tokens, batch, all heads, dim]
    before = message.clone()
    views = iter(message.transpose(0, 1).split([x.shape[2] for x in present], 2))

    kernel = RasterKernel(sparse, scale, DEVICE, use_triton)
    results = run_raster(kernel, *(None if x is None else next(views) for x in inputs))

    oracle.assert_raster_accurate(results, inputs, sparse.grid, sparse.tile, sparse.kept_tiles, scale)
    assert torch.equal(message, before)


def test_fine_and_lse_are_dense_attention_when_every_tile_is_kept(use_triton):
    q, k, v, gate, _ = random_inputs(120, 120, DEVICE)
    _, fine, lse = RasterKernel(VideoSparse((5, 4, 6), SMALL, sparsity=0), 0.1, DEVICE, use_triton).forward(
        q, k, v, gate
    )
    logits = q[0, :, 0].double() @ k[0, :, 0].double().T * 0.1
    torch.testing.assert_close(lse[0, 0], logits.logsumexp(1).float())
    exact = logits.softmax(1) @ v[0, :, 0].double()
    assert (fine[0, :, 0] - exact).abs().max() <= torch.finfo(HALF).eps * exact.abs().max()


def test_a_head_does_not_depend_on_the_others(use_triton):
    sparse = VideoSparse((9, 14, 20) if ON_GPU else (5, 4, 3), SMALL, sparsity=0.7)
    inputs = random_inputs(sparse.tokens, sparse.tokens, DEVICE, heads=(3, 3))
    kernel = RasterKernel(sparse, 0.1, DEVICE, use_triton)
    together, alone = run_raster(kernel, *inputs), run_raster(kernel, *(x[:, :, 2:] for x in inputs))
    assert all(torch.equal(a[:, :, 2:], b) for a, b in zip(together, alone, strict=True))


@needs_triton
@pytest.mark.parametrize("topk", [1, 290, 600])
def test_selection_and_lists_of_long_rows(topk):
    from sp_attn.kernels.sparse.selection import lists_of_keys, select_tiles
    from sp_attn.kernels.sparse.tiling import Tiling

    q, k, *_ = (x.round() for x in random_inputs(2, 600, DEVICE))  # whole numbers: exact dots, and many ties
    scores = oracle.tile_scores(q, k, *(oracle.packed_tiles([1] * count, 1) for count in (2, 600)))
    expected = oracle.best_tiles(scores, topk)
    kept = select_tiles(q, k, topk, 128**-0.5)
    assert torch.equal(kept.cpu(), expected)

    sizes = torch.arange(600, dtype=torch.int32) * 37 % 256 + 1
    keys = Tiling(torch.zeros(600, 256, dtype=torch.int32, device=DEVICE), sizes.to(DEVICE))
    lists = lists_of_keys(kept, topk, keys, keys, 64)
    live = ~padding(sizes.tolist(), LARGE, CPU).view(-1, 64)
    for row in range(2):
        chosen = expected[0, 0, row].repeat_interleave(4)
        full, partly = ((chosen & x).nonzero().flatten() for x in (live.all(1), live.any(1) & ~live.all(1)))
        assert lists.counts[0, 0, row].tolist() == [len(full), len(partly)]
        assert lists.indices[0, 0, row, : len(full) + len(partly)].tolist() == partly.tolist() + full.tolist()


def test_the_cpu_holds_only_the_kept_tiles_logits():
    inputs = random_inputs(64 * 32, 64 * 32, CPU, torch.float32, dim=8)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        run_tiled(inputs, [64] * 32, [64] * 32, 2, SMALL)
    largest = max(event.self_cpu_memory_usage for event in profile.events())
    assert inputs[0].nbytes <= largest < 4 * inputs[0].nbytes  # one query tile's logits for all keys would take 8


@needs_gpu
@pytest.mark.parametrize("tile", [SMALL, LARGE], ids=str)
def test_a_480p_video(tile):
    from sp_attn.features.video_sparse.raster import _raster_tiling
    from sp_attn.kernels.sparse.pooling import tile_and_pool
    from sp_attn.kernels.sparse.selection import select_tiles

    sparse, scale = VideoSparse((21, 30, 52), tile, sparsity=0.9), 128**-0.5
    inputs = random_inputs(sparse.tokens, sparse.tokens, DEVICE, heads=(2, 1))
    results = run_raster(RasterKernel(sparse, scale, DEVICE, True), *inputs)

    # Among so many scores, a few round the other way in fp32 than in float64. So take the kernels' own choice,
    # and require that no dropped tile beats a kept one by more than such a rounding.
    means = (tile_and_pool(x, _raster_tiling(sparse, DEVICE))[1] for x in inputs[:2])
    kept = select_tiles(*means, sparse.kept_tiles, scale)
    tiles = oracle.raster_tiles(sparse.grid, tile)
    scores = oracle.tile_scores(*inputs[:2], tiles, tiles).double()
    worst_kept, best_dropped = scores.where(kept, torch.inf).amin(3), scores.where(~kept, -torch.inf).amax(3)
    assert (kept.sum(3) == sparse.kept_tiles).all()
    assert (best_dropped - worst_kept <= 2 * torch.finfo(HALF).eps * worst_kept.abs()).all()
    oracle.assert_accurate(results, inputs, tiles, tiles, kept)


@needs_gpu
def test_warm_calls_repeat_bit_for_bit_without_a_sync_and_in_a_graph():
    inputs = random_inputs(40 * 256, 40 * 256, DEVICE, heads=(4, 4))
    sizes = torch.arange(40, device=DEVICE) * 37 % 256 + 1
    first = run_tiled(inputs, sizes, sizes, 9, LARGE)
    torch.cuda.set_sync_debug_mode("error")
    try:
        repeats = [run_tiled(inputs, sizes, sizes, 9, LARGE) for _ in range(5)]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        repeats.append(run_tiled(inputs, sizes, sizes, 9, LARGE))
    graph.replay()
    assert all(all(map(torch.equal, first, again)) for again in repeats)

    sizes[3] = 257  # behind the back of the check on the host
    assert run_tiled(inputs, sizes, sizes, 9, LARGE)[0].isnan().any()


@needs_gpu
@pytest.mark.parametrize("tile", [SMALL, LARGE], ids=str)
def test_agrees_with_fastvideo_kernel(tile):
    theirs = pytest.importorskip("fastvideo_kernel").video_sparse_attn
    sizes = [len(tokens) for tokens in oracle.raster_tiles((7, 14, 20), tile)]
    dead = padding(sizes, tile, DEVICE)
    inputs = [x.masked_fill(dead, 0) for x in random_inputs(len(dead), len(dead), DEVICE, heads=(2, 2))]
    arguments = inputs, *[torch.tensor(sizes, dtype=torch.int32, device=DEVICE)] * 2, 4, tile
    for name, ours, other in zip(oracle.RESULTS, run_tiled(*arguments), run_tiled(*arguments, theirs), strict=True):
        ours, other = ours.float(), other.float().masked_fill(dead, 0)
        assert (ours - other).abs().mean() < 0.01 * other.abs().mean(), name
