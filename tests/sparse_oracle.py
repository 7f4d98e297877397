"""Video Sparse Attention, written from the definition and sharing no code with the package.

Tensors are [batch, tokens, heads, dim]. A tiling is a list that holds, for each tile, a tensor of its tokens.
"""

import math
from itertools import product

import torch
from torch.nn.functional import scaled_dot_product_attention

from tests.oracle import assert_as_accurate

RESULTS = ("out", "dq", "dk", "dv", "dgate")


def raster_tiles(grid, tile):
    tokens = torch.arange(math.prod(grid)).view(grid)
    corners = product(*(range(0, length, edge) for length, edge in zip(grid, tile, strict=True)))
    return [tokens[t : t + tile[0], h : h + tile[1], w : w + tile[2]].flatten() for t, h, w in corners]


def packed_tiles(sizes, slots):
    """The tiling of tensors that hold tile after tile, each with its tokens at the front."""
    return [torch.arange(size) + index * slots for index, size in enumerate(sizes)]


def _means(x, tiles, heads):
    """[batch, heads, tiles, dim]: exact, then rounded to the dtype of x."""
    means = torch.stack([x[:, tokens].double().mean(1) for tokens in tiles], 2).to(x.dtype)
    return means.repeat_interleave(heads // x.shape[2], 1)


def tile_scores(q, k, q_tiles, k_tiles, scale=None):
    """[batch, heads, query tiles, key tiles], with each step rounded to the inputs' dtype."""
    dots = _means(q, q_tiles, q.shape[2]).double() @ _means(k, k_tiles, q.shape[2]).double().mT
    return (dots.to(q.dtype).double() * (q.shape[3] ** -0.5 if scale is None else scale)).to(q.dtype)


def best_tiles(scores, topk):
    """Bool, like `scores`. Ties go to the lowest index."""
    kept = torch.zeros(scores.shape, dtype=torch.bool)
    for row, values in zip(kept.flatten(0, 2), scores.flatten(0, 2).tolist(), strict=True):
        row[sorted(range(len(values)), key=lambda index: (-values[index], index))[:topk]] = True
    return kept


def _attend(q, k, v, scale):
    if q.dtype == torch.float64:
        return (q @ k.mT * scale).softmax(-1) @ v
    return scaled_dot_product_attention(q[None, None], k[None, None], v[None, None], scale=scale)[0, 0]


def sparse_attention(q, k, v, gate, q_tiles, k_tiles, kept, scale=None):
    """Differentiable, in the inputs' dtype: plain maths in float64, and SDPA, the yardstick, in any other."""
    batch, _, heads, dim = q.shape
    scale = dim**-0.5 if scale is None else scale
    q_means, k_means, v_means = _means(q, q_tiles, heads), _means(k, k_tiles, heads), _means(v, k_tiles, heads)
    live = torch.cat(q_tiles).to(q.device)
    tile_of = torch.repeat_interleave(torch.tensor([len(tokens) for tokens in q_tiles])).to(q.device)
    # A key's gradient has many terms, and a good kernel does not round between them.
    wide_k, wide_v = k.double(), v.double()
    out = torch.zeros_like(q)
    for row, head in product(range(batch), range(heads)):
        kv_head = head // (heads // k.shape[2])
        head_q, head_k, head_v = q[row, :, head], wide_k[row, :, kv_head], wide_v[row, :, kv_head]
        fine = []
        for tokens, chosen in zip(q_tiles, kept[row, head].tolist(), strict=True):
            keys = torch.cat([tile for tile, keep in zip(k_tiles, chosen, strict=True) if keep]).to(q.device)
            fine.append(_attend(head_q[tokens], head_k[keys].to(q.dtype), head_v[keys].to(q.dtype), scale))
        coarse = _attend(q_means[row, head], k_means[row, head], v_means[row, head], scale)
        coarse = coarse.double()[tile_of].to(q.dtype)
        out[row, live, head] = torch.cat(fine) + (coarse if gate is None else coarse * gate[row, live, head])
    return out


def raster_attention(q, k, v, gate, grid, tile, topk, scale=None, dtype=torch.float64):
    """The output for tokens in raster order, computed in `dtype`. Tiles are chosen in the inputs' own dtype."""
    tiles = raster_tiles(grid, tile)
    kept = best_tiles(tile_scores(q.detach(), k.detach(), tiles, tiles, scale), topk)
    q, k, v, gate = (None if x is None else x.to(dtype) for x in (q, k, v, gate))
    return sparse_attention(q, k, v, gate, tiles, tiles, kept, scale)


def _results(inputs, dtype, *arguments):
    *leaves, dout = (None if x is None else x.detach().to(dtype).requires_grad_() for x in inputs)
    out = sparse_attention(*leaves, *arguments)
    gradients = torch.autograd.grad(out, [x for x in leaves if x is not None], dout.detach())
    return [x.detach().cpu().double() for x in (out, *gradients)]


def assert_accurate(results, inputs, q_tiles, k_tiles, kept, scale=None):
    """Hold (out, dq, dk, dv, dgate), or the first few, to the project's bound. `inputs`: q, k, v, gate, dout."""
    dtype = inputs[0].dtype
    exact = _results(inputs, torch.float64, q_tiles, k_tiles, kept, scale)
    yardstick = _results(inputs, dtype, q_tiles, k_tiles, kept, scale)
    terms = {"dq": exact[0], "dk": exact[3]}
    for index, (name, got) in enumerate(zip(RESULTS, results, strict=False)):
        if name == "dgate" and inputs[3] is None:
            assert got is None
            continue
        assert got.dtype == dtype, name
        right = exact[index]
        assert_as_accurate(name, got, right, yardstick[index] - right, dtype, terms.get(name, right))


def assert_raster_accurate(results, inputs, grid, tile, topk, scale=None):
    tiles = raster_tiles(grid, tile)
    kept = best_tiles(tile_scores(inputs[0].detach(), inputs[1].detach(), tiles, tiles, scale), topk)
    assert_accurate(results, inputs, tiles, tiles, kept, scale)
