"""Which tile a program owns, and which tiles it walks.

A walk is a list of full tiles and a list of partial ones. The kernels know it only through the functions
here: how long the lists are, where a tile starts, and the mask inside a tile. Each has a case for `BandTiles`,
which all heads share, and one for `TileLists`, where `V.slots` is set.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

# Heads that run together. Few enough that their walked tiles stay in the L2 cache, and enough that the short
# tiles of the last ones fill the time that their long tiles take.
_HEADS_TOGETHER = tl.constexpr(4)


class TileLists(NamedTuple):
    """What each video tile of each head walks. The kernels' inputs hold tile after tile, padded with zeros.

    A list of queries runs through all the query heads of a group, as if they were one long sequence.
    """

    indices: Tensor  # [batch, heads, video tiles, capacity]: the partial tiles, then the full ones
    capacity: int
    counts: Tensor  # [batch, heads, video tiles, full and partial]
    order: Tensor  # [batch, heads, video tiles]: the order in which a head's video tiles run
    tokens: Tensor  # the owned side's `Tiling`
    sizes: Tensor
    walked_sizes: Tensor


@triton.jit
def open_walk(tiles: tl.tuple, length: tl.tensor, heads: tl.tensor, V: tl.constexpr) -> tuple:
    """This program's batch row, head and first token, its counts of (full, partial) tiles, and its walk."""
    return _open_list(tiles, length, heads, V) if V.slots else _open_band(tiles, length, heads, V)


@triton.jit
def _open_list(tiles: tl.tuple, length: tl.tensor, heads: tl.tensor, V: tl.constexpr) -> tuple:
    # Heads run one after another: their reads are scattered, so even one head fills the L2 cache.
    turn = tl.program_id(0) // (V.slots // V.owned)
    offset = tl.program_id(0) % (V.slots // V.owned) * V.owned
    batch_head = turn // (length // V.slots)
    tile = tl.load(tiles.order + turn)
    row = batch_head * (length // V.slots) + tile
    live = tl.load(tiles.sizes + tile) - offset
    full = tl.where(live > 0, tl.load(tiles.counts + 2 * row), 0)
    partial = tl.where(live > 0, tl.load(tiles.counts + 2 * row + 1), 0)
    walk = (tiles.indices + row.to(tl.int64) * tiles.capacity + partial, partial, tiles.walked_sizes, live)
    return batch_head // heads, batch_head % heads, tile * V.slots + offset, (full, partial), walk


@triton.jit
def _open_band(tiles: tl.tuple, length: tl.tensor, heads: tl.tensor, V: tl.constexpr) -> tuple:
    count = (length + V.owned - 1) // V.owned
    program = tl.program_id(0)
    earlier = program // (count * _HEADS_TOGETHER) * _HEADS_TOGETHER
    together = tl.minimum(tl.num_programs(0) // count - earlier, _HEADS_TOGETHER)
    program -= earlier * count
    batch_head = earlier + program % together

    run = tiles.runs + program // together * 5
    start = tl.load(run) * V.owned
    first_tile = tl.load(run + 1) // V.walked
    first_full = (tl.load(run + 2) + V.walked - 1) // V.walked
    full = tl.maximum(tl.load(run + 3) // V.walked - first_full, 0)
    partial = tl.maximum((tl.load(run + 4) + V.walked - 1) // V.walked - first_tile, 0) - full

    tokens = start + tl.arange(0, V.owned)
    walk = ((first_tile, first_full, full), tl.load(tiles.first + tokens), tl.load(tiles.stop + tokens))
    return batch_head // heads, batch_head % heads, start, (full, partial), walk


@triton.jit
def _list_entry(address: tl.tensor, V: tl.constexpr) -> tl.tensor:
    if V.interpreted:
        entry = tl.load(address)
    else:  # Triton would give a plain load a pipeline stage of its own, at the cost of the tiles' stages
        entry = tl.inline_asm_elementwise("ld.global.nc.b32 $0, [$1];", "=r,l", [address], tl.int32, True, 1)
    return entry


@triton.jit
def walked_start(walk: tl.tuple, step: tl.tensor, PARTIAL: tl.constexpr, V: tl.constexpr) -> tl.tensor:
    """The first token of the `step`-th full or partial tile."""
    if V.slots:
        full_tiles, partial, _, _ = walk
        tile = _list_entry(full_tiles + (step - partial if PARTIAL else step), V)
    else:
        first_tile, first_full, full = walk[0]
        if PARTIAL:
            tile = first_tile + step
            tile += tl.where(tile >= first_full, full, 0)
        else:
            tile = first_full + step
    return tile * V.walked


@triton.jit
def walked_queries(
    walk: tl.tuple, step: tl.tensor, rows: tl.tensor, group: tl.tensor, PARTIAL: tl.constexpr, V: tl.constexpr
) -> tuple:
    """The first token and the head, within its group, of a key tile's `step`-th tile of queries."""
    if V.slots:
        tile, per_head = walked_start(walk, step, PARTIAL, V) // V.walked, rows // V.walked
        start, member = tile % per_head * V.walked, tile // per_head
    else:
        start, member = walked_start(walk, step // group, PARTIAL, V), step % group
    return start, member


@triton.jit
def visible(walk: tl.tuple, start: tl.tensor, V: tl.constexpr) -> tl.tensor:
    """The mask of the tile at `start`, which broadcasts to [owned, walked]."""
    offsets = tl.arange(0, V.walked)[None, :]
    if V.slots:
        mask = offsets < tl.load(walk[2] + start // V.slots) - start % V.slots
    else:
        _, first, stop = walk
        mask = (offsets >= (first - start)[:, None]) & (offsets < (stop - start)[:, None])
    return mask


@triton.jit
def meets_any(walk: tl.tuple, V: tl.constexpr) -> tl.tensor:
    """Whether each owned token meets any walked one."""
    return tl.arange(0, V.owned) < walk[3] if V.slots else walk[1] < walk[2]
