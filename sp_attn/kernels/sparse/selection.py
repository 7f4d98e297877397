"""From the tiles' means to the lists that the attention kernels walk.

The scores have a kernel of their own, since a library's batched product may round a head's differently
according to the number of heads.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from sp_attn.kernels.attention.operands import load_tile, strided
from sp_attn.kernels.attention.walk import TileLists
from sp_attn.kernels.sparse.tiling import Tiling

_SQUARE = tl.constexpr(64)  # the side of a program's square of scores
_CHUNK = tl.constexpr(256)  # columns that a warp takes at a time


@triton.jit(do_not_specialize=["rows", "columns", "heads", "group"])
def _rank_kernel(
    q_means: tl.tuple,
    k_means: tl.tuple,
    ranks: tl.tensor,  # int16 [batch, heads, rows, columns]: integers that order as the scores do
    rows: tl.int32,
    columns: tl.int32,
    heads: tl.int32,
    group: tl.int32,
    scale: tl.float32,
    DIM: tl.constexpr,
) -> None:
    batch_head, row, column = tl.program_id(0), tl.program_id(1) * _SQUARE, tl.program_id(2) * _SQUARE
    batch, head = batch_head // heads, batch_head % heads
    q = load_tile(q_means, (batch, head, row, rows), None, _SQUARE, DIM)
    k = load_tile(k_means, (batch, head // group, column, columns), None, _SQUARE, DIM)
    scores = (tl.dot(q, k.T).to(q.dtype).to(tl.float32) * scale).to(q.dtype)  # rounded twice, which decides what ties
    bits = scores.to(tl.int16, bitcast=True).to(tl.int32)
    down, across = row + tl.arange(0, _SQUARE)[:, None], column + tl.arange(0, _SQUARE)[None, :]
    ranks += (batch_head.to(tl.int64) * rows + down) * columns + across
    tl.store(ranks, tl.where(bits < 0, -(bits & 0x7FFF), bits).to(tl.int16), (down < rows) & (across < columns))


@triton.jit
def _load_ranks(ranks: tl.tensor, start: tl.tensor, columns: tl.tensor) -> tl.tensor:
    across = start + tl.arange(0, _CHUNK)
    return tl.load(ranks + across, across < columns, other=-(2**15)).to(tl.int32)  # below every score


@triton.jit
def _count_from(ranks: tl.tensor, columns: tl.tensor, least: tl.tensor) -> tl.tensor:
    counts = tl.full([_CHUNK], 0, tl.int32)
    for start in range(0, columns, _CHUNK):
        counts += (_load_ranks(ranks, start, columns) >= least).to(tl.int32)
    return tl.sum(counts)


@triton.jit(do_not_specialize=["columns", "topk"])
def _keep_kernel(ranks: tl.tensor, kept: tl.tensor, columns: tl.int32, topk: tl.int32) -> None:
    """Mark exactly `topk` columns of a row: bisect for the lowest rank kept, and take its ties from the left."""
    row = tl.program_id(0).to(tl.int64) * columns
    cut = tl.full([], -(2**15), tl.int32)
    for bit in range(16):
        higher = cut + (2**15 >> bit)
        cut = tl.where(_count_from(ranks + row, columns, higher) >= topk, higher, cut)
    ties_left = topk - _count_from(ranks + row, columns, cut + 1)
    for start in range(0, columns, _CHUNK):
        chunk = _load_ranks(ranks + row, start, columns)
        ties = (chunk == cut).to(tl.int32)
        across = start + tl.arange(0, _CHUNK)
        keep = (chunk > cut) | ((chunk == cut) & (tl.cumsum(ties) <= ties_left))
        tl.store(kept + row + across, keep, across < columns)
        ties_left -= tl.sum(ties)


@triton.jit(do_not_specialize=["capacity", "columns", "tiles", "parts", "walked", "least_full"])
def _list_kernel(
    kept: tl.tensor,  # [rows, columns]; the columns run through the `tiles` video tiles once or more
    sizes: tl.tensor,
    indices: tl.tensor,
    counts: tl.tensor,
    capacity: tl.int32,
    columns: tl.int32,
    tiles: tl.int32,
    parts: tl.int32,  # walked tiles per video tile
    walked: tl.int32,
    least_full: tl.int32,  # the fewest live slots of a walked tile that needs no mask
) -> None:
    row = tl.program_id(0).to(tl.int64)
    listed = tl.full([], 0, tl.int32)
    for FULL in tl.static_range(2):
        before = listed
        for start in range(0, columns * parts, _CHUNK):
            index = start + tl.arange(0, _CHUNK)
            column = index // parts
            keep = tl.load(kept + row * columns + column, column < columns, other=0) != 0
            live = tl.load(sizes + column % tiles, keep, other=0) - index % parts * walked
            take = (live >= least_full) if FULL else (live > 0) & (live < least_full)
            tl.store(indices + row * capacity + listed + tl.cumsum(take.to(tl.int32)) - 1, index, take)
            listed += tl.sum(take.to(tl.int32))
        tl.store(counts + 2 * row + 1 - FULL, listed - before)


def select_tiles(q_means: Tensor, k_means: Tensor, topk: int, scale: float) -> Tensor:
    """Bool [batch, heads, query tiles, key tiles]: the `topk` best of each row. Ties go to the lowest index."""
    (batch, rows, heads, dim), (_, columns, kv_heads, _) = q_means.shape, k_means.shape
    ranks = q_means.new_empty(batch, heads, rows, columns, dtype=torch.int16)
    grid = (batch * heads, -(-rows // _SQUARE.value), -(-columns // _SQUARE.value))
    _rank_kernel[grid](strided(q_means), strided(k_means), ranks, rows, columns, heads, heads // kv_heads, scale, dim)
    kept = torch.empty_like(ranks, dtype=torch.bool)
    _keep_kernel[(batch * heads * rows,)](ranks, kept, columns, topk, num_warps=1)
    return kept


def _lists(kept: Tensor, most_kept: int, tiling: Tiling, walked: int, least_full: int) -> tuple[Tensor, int, Tensor]:
    """The indices, capacity and counts of `TileLists`, for walks over the video tiles of `tiling`."""
    (batch, heads, rows, columns), (tiles, slots) = kept.shape, tiling.tokens.shape
    parts = slots // walked
    capacity = -(-most_kept * parts // 16) * 16 + 16  # Triton would compile again for a number that 16 does not divide
    indices = kept.new_empty(batch, heads, rows, capacity, dtype=torch.int32)
    counts = kept.new_empty(batch, heads, rows, 2, dtype=torch.int32)
    _list_kernel[(batch * heads * rows,)](
        kept, tiling.sizes, indices, counts, capacity, columns, tiles, parts, walked, least_full, num_warps=1
    )
    return indices, capacity, counts


def lists_of_keys(kept: Tensor, topk: int, queries: Tiling, keys: Tiling, walked: int) -> TileLists:
    """What each query tile walks, in steps of `walked` keys."""
    batch, heads, rows, _ = kept.shape
    order = torch.arange(rows, dtype=torch.int32, device=kept.device).repeat(batch * heads)
    return TileLists(*_lists(kept, topk, keys, walked, walked), order, *queries, keys.sizes)


def lists_of_queries(kept: Tensor, kv_heads: int, queries: Tiling, keys: Tiling, walked: int) -> TileLists:
    """What each key tile walks, in steps of `walked` queries. Popular tiles run first, as they take longest."""
    by_key = kept.view(len(kept), kv_heads, -1, kept.shape[3]).mT.contiguous()
    indices, capacity, counts = _lists(by_key, by_key.shape[3], queries, walked, 1)
    order = counts[..., 0].argsort(dim=2, descending=True, stable=True).int().contiguous()
    return TileLists(indices, capacity, counts, order, *keys, queries.sizes)
