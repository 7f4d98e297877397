"""Dividing the backward among blocks.

A block that walks all queries of a key tile, for all query heads of its group, writes dk and dv itself. Smaller jobs
fill the SMs more evenly, but must add theirs up in fp32.
"""

import math
from typing import NamedTuple

from sp_attn.plan.geometry.band_mask import pairs_in
from sp_attn.plan.geometry.blocks import Block

# On an H100, in the time that a block takes over one walked tile.
_JOB_COST = 2  # its start and end
_ADDING_COST = 2  # adding its dk and dv to their sums
_SUMS_COST = 6  # clearing and converting the sums of one key tile

_PARTS = (1, 2, 3, 4, 6, 8, 12, 16, 32, 64)
_EVEN = 0.8  # walks count as equal if the mean one is this share of the longest


class Division(NamedTuple):
    members: int  # query heads in a job
    parts: int  # jobs among which a key tile's queries are divided


def divide_backward(
    blocks: tuple[Block, ...], sequences: int, group: int, owned: int, walked: int, processors: int
) -> Division:
    """`sequences` counts the K/V heads of all batch rows."""
    keys = blocks[-1].k_stop
    mean_rows = sum(map(pairs_in, blocks)) / keys
    longest_rows = _longest_walk(blocks[0]) if len(blocks) == 1 else min(2 * mean_rows, blocks[-1].q_stop)
    is_even = mean_rows >= _EVEN * longest_rows
    key_tiles = sequences * math.ceil(keys / owned)

    def cost(division: Division) -> float:
        jobs_per_tile = group // division.members * division.parts
        overhead = _JOB_COST + _ADDING_COST * (jobs_per_tile > 1)
        mean, longest = (rows / walked * group / jobs_per_tile + overhead for rows in (mean_rows, longest_rows))
        rounds = key_tiles * jobs_per_tile / processors
        walking = max(longest, mean * (math.ceil(rounds) if is_even else rounds))
        return walking + _SUMS_COST * key_tiles / processors * (jobs_per_tile > 1)

    # With unequal walks, blocks drift apart from head to head, and no longer find each other's tiles in the L2 cache.
    whole = [Division(group, 1)] if is_even else []
    return min([*whole, *(Division(1, parts) for parts in _PARTS)], key=cost)


def _longest_walk(block: Block) -> int:
    return min(block.rows, block.left + block.right + 1) if min(block.band) >= 0 else block.rows
