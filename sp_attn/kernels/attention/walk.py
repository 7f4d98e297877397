"""Which tile a program owns, and which tiles it walks.

A walk is a list of full tiles and a list of partial ones. The kernels know it only through the functions
here: how long the lists are, where a tile starts, and the mask inside a tile. Another source of tiles, such
as explicit lists for each head, needs its own case in these functions and no change to the kernels' loops.
"""

import triton
import triton.language as tl

# Heads that run together. Few enough that their walked tiles stay in the L2 cache, and enough that the short
# tiles of the last ones fill the time that their long tiles take.
_HEADS_TOGETHER = tl.constexpr(4)


@triton.jit
def open_walk(tiles: tl.tuple, length: tl.tensor, heads: tl.tensor, V: tl.constexpr) -> tuple:
    """This program's batch row, head and first token, its counts of (full, partial) tiles, and its walk."""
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
def walked_start(walk: tl.tuple, step: tl.tensor, PARTIAL: tl.constexpr, V: tl.constexpr) -> tl.tensor:
    """The first token of the `step`-th full or partial tile."""
    first_tile, first_full, full = walk[0]
    if PARTIAL:
        tile = first_tile + step
        tile += tl.where(tile >= first_full, full, 0)
    else:
        tile = first_full + step
    return tile * V.walked


@triton.jit
def visible(walk: tl.tuple, start: tl.tensor, V: tl.constexpr) -> tl.tensor:
    """The mask [owned, walked] of the tile at `start`."""
    _, first, stop = walk
    offsets = tl.arange(0, V.walked)[None, :]
    return (offsets >= (first - start)[:, None]) & (offsets < (stop - start)[:, None])


@triton.jit
def meets_any(walk: tl.tuple) -> tl.tensor:
    """Whether each owned token meets any walked one."""
    _, first, stop = walk
    return first < stop
