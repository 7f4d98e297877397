"""From a mask to blocks, and from blocks to the calls that a kernel can take."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

from sp_attn.plan.geometry.blocks import CAUSAL, FULL, Block, BlockRules
from sp_attn.plan.geometry.mask import Mask
from sp_attn.plan.geometry.ranges import Buffer, Range, Ranges


class Call(NamedTuple):
    """One kernel call on a slice of the queries and a slice of the keys. Its blocks index those slices."""

    rows: Range
    keys: Range
    blocks: tuple[Block, ...]


def find_blocks(mask: Mask, queries: Ranges, keys: Ranges) -> tuple[Block, ...]:
    """Cover what `queries` see of `keys`, indexed by row of their buffers. No row is in two blocks."""
    if not queries or not keys:
        return ()
    blocks: list[Block] = []
    for block in _straight_runs(mask, queries, Buffer(keys)):
        joined = _join(blocks[-1], block, mask.has_window) if blocks else None
        if joined:
            blocks[-1] = joined
        else:
            blocks.append(block)
    return tuple(blocks)


def _straight_runs(mask: Mask, queries: Ranges, keys: Buffer) -> Iterator[Block]:
    """Runs of rows over which each end of the visible keys either stands still or advances by one per row."""
    edges = [edge for run in keys.positions for edge in run]
    diagonal = mask.keys - mask.queries
    reaches = [diagonal - mask.left] * (mask.left >= 0) + [diagonal + mask.right] * (mask.right >= 0)
    row = 0
    for run in queries:
        for (start, stop), document in mask.pieces(run):
            cuts = {start, stop}
            for reach in reaches:  # query i's band ends at key i + reach; cut where that crosses an edge
                crossed = edges[bisect_right(edges, start + reach) : bisect_left(edges, stop + reach)]
                cuts.update([edge - reach for edge in (*crossed, *document) if start < edge - reach < stop])
            for low, high in pairwise(sorted(cuts)):
                first, first_stop = mask.visible(low, document)
                first, first_stop = keys.rows_before(first), keys.rows_before(first_stop)
                if first < first_stop:
                    last, last_stop = mask.visible(high - 1, document)
                    bottom = keys.rows_before(last), keys.rows_before(last_stop)
                    yield _block(row, row + high - low, (first, first_stop), bottom)
                row += high - low


def _block(q_start: int, q_stop: int, top: Range, bottom: Range) -> Block:
    """The block whose first row sees the keys `top`, and whose last row sees `bottom`."""
    left = bottom[1] - 1 - bottom[0] if bottom[0] > top[0] else -1
    right = top[1] - bottom[1] + q_stop - q_start - 1 if top[1] < bottom[1] else -1
    return Block(q_start, q_stop, top[0], bottom[1], left, right)


def _join(upper: Block, lower: Block, windows: bool) -> Block | None:
    if upper.q_stop != lower.q_start or (upper.k_start != lower.k_start and not windows):
        return None
    seam = upper.q_stop
    joined = _block(upper.q_start, lower.q_stop, upper.visible(upper.q_start), lower.visible(lower.q_stop - 1))
    # FA2 mistakes a window for none when a side exceeds the keys, as it may with more rows than keys.
    legal = joined.band in (FULL, CAUSAL) or (windows and joined.rows <= joined.keys)
    checks = ((upper, upper.q_start), (upper, seam - 1), (lower, seam))
    return joined if legal and all(joined.visible(row) == part.visible(row) for part, row in checks) else None


def group_calls(blocks: tuple[Block, ...], rules: BlockRules) -> list[Call]:
    """As few calls as the kernel's rules allow."""
    groups: list[list[Block]] = []
    for block in _square_causal(blocks) if rules.square_causal else blocks:
        for group in groups if rules.batching != "single" else ():
            last = group[-1]
            if rules.batching == "any" or (
                last.band == block.band and last.k_stop <= block.k_start and last.q_stop <= block.q_start
            ):
                group.append(block)
                break
        else:
            groups.append([block])
    return [_call(group) for group in groups]


def _square_causal(blocks: tuple[Block, ...]) -> Iterator[Block]:
    for block in blocks:
        if block.band == CAUSAL and block.keys > block.rows:
            corner = block.k_stop - block.rows
            yield Block(block.q_start, block.q_stop, block.k_start, corner)
            yield block._replace(k_start=corner)
        else:
            yield block


def _call(blocks: list[Block]) -> Call:
    row, key = blocks[0].q_start, blocks[0].k_start
    shifted = blocks
    if row or key:
        shifted = [Block(q0 - row, q1 - row, k0 - key, k1 - key, *band) for q0, q1, k0, k1, *band in blocks]
    return Call((row, blocks[-1].q_stop), (key, blocks[-1].k_stop), tuple(shifted))
