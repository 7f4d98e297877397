"""Video Sparse Attention on one GPU: agreement with fastvideo-kernel, and speed beside it.

Run `python -m benchmarks.video_sparse`. Inputs are unit Gaussians in bf16 with a gate, and zeros in the padding.
Times are of whole calls, selection included. Contenders take turns, since the GPU's clock drifts under load.
"""

import argparse
import math
from collections.abc import Callable
from functools import partial
from importlib import import_module
from itertools import product
from types import ModuleType

import torch
from torch import Tensor

from benchmarks.kernels import median_seconds
from sp_attn.features.video_sparse import VideoSparse, video_sparse_attn
from sp_attn.features.video_sparse.config import TILES
from sp_attn.features.video_sparse.raster import RasterKernel

RESULTS = ("out", "dq", "dk", "dv", "dgate")


def tile_sizes(sparse: VideoSparse) -> Tensor:
    axes = (
        [min(edge, length - start) for start in range(0, length, edge)]
        for length, edge in zip(sparse.known_grid, sparse.tile, strict=True)
    )
    return torch.tensor([math.prod(box) for box in product(*axes)], dtype=torch.int32, device="cuda")


def longest_kernel(call: Callable[[], object]) -> str:
    """Its name tells which of a library's implementations ran."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        call()
        torch.cuda.synchronize()
    return max(profile.key_averages(), key=lambda event: event.self_device_time_total).key[:60]


def compare(sparse: VideoSparse, peer: ModuleType, heads: int, dim: int, turns: int) -> None:
    sizes = tile_sizes(sparse)
    live = (torch.arange(math.prod(sparse.tile), device="cuda") < sizes[:, None]).view(-1, 1)
    torch.manual_seed(0)
    *leaves, dout = (torch.randn(1, heads, len(live), dim, device="cuda").bfloat16() * live for _ in range(5))
    q, k, v, gate = (x.requires_grad_() for x in leaves)

    forwards: dict[str, Callable[[], object]] = {}
    backwards: dict[str, Callable[[], object]] = {}
    results = {}
    for name, attention in (("sp_attn", video_sparse_attn), ("fastvideo", peer.video_sparse_attn)):
        forward = partial(attention, q, k, v, sizes, sizes, sparse.kept_tiles, sparse.tile, gate)
        out = forward()
        backward = partial(torch.autograd.grad, out, leaves, dout, retain_graph=True)
        results[name] = [x.detach().float() * live for x in (out, *backward())]
        forwards[name], backwards[name] = torch.no_grad()(forward), backward

    kernel = RasterKernel(sparse, dim**-0.5, q.device, use_triton=True)
    *raster, raster_dout = (x.detach()[:, :, live[:, 0]].transpose(1, 2).contiguous() for x in (*leaves, dout))
    forwards["raster"] = partial(kernel.forward, *raster)
    backwards["raster"] = partial(kernel.backward, raster_dout, *(*raster, *kernel.forward(*raster)[1:]))

    print(f"\nTile {sparse.tile}, {sparse.kept_tiles} of {sparse.tiles} kept")
    differences = (
        f"{name} {(ours - theirs).abs().mean() / theirs.abs().mean():.4f}"
        for name, ours, theirs in zip(RESULTS, *results.values(), strict=True)
    )
    print("  mean |difference| / mean |fastvideo|:", ", ".join(differences))
    for direction, calls in (("forward", forwards), ("backward", backwards)):
        ms = {name: seconds * 1e3 for name, seconds in median_seconds(calls, turns).items()}
        print(
            f"  {direction}: sp_attn {ms['sp_attn']:.2f} ms (in raster order {ms['raster']:.2f}), "
            f"fastvideo {ms['fastvideo']:.2f} ms, {ms['fastvideo'] / ms['sp_attn']:.2f} times as fast; "
            f"fastvideo ran {longest_kernel(calls['fastvideo'])}"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--grid", type=int, nargs=3, default=[20, 48, 80], help="tokens in time, height and width")
    parser.add_argument("--heads", type=int, default=5, help="attention heads")
    parser.add_argument("--head-dim", type=int, choices=(64, 128), default=128, help="size of a head")
    parser.add_argument("--sparsity", type=float, default=0.9, help="share of tiles dropped")
    parser.add_argument("--turns", type=int, default=11, help="timings per contender, of which the median counts")
    arguments = parser.parse_args()
    if min(arguments.turns, arguments.heads) < 1:
        parser.error("--turns and --heads must be at least 1")
    try:
        settings = [VideoSparse(arguments.grid, tile, sparsity=arguments.sparsity) for tile in reversed(TILES)]
    except ValueError as error:
        parser.error(str(error))
    if not torch.cuda.is_available():
        parser.error("this benchmark needs a CUDA GPU")
    try:
        peer = import_module("fastvideo_kernel")
    except ImportError as error:
        parser.error(f"{error}; pip install fastvideo-kernel==0.3.5")

    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, fastvideo-kernel {peer.__version__}")
    print(f"{settings[0].tokens:,} tokens, {arguments.heads} heads of dim {arguments.head_dim}")
    for sparse in settings:
        compare(sparse, peer, arguments.heads, arguments.head_dim, arguments.turns)


if __name__ == "__main__":
    main()
