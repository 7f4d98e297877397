"""Seeded random layouts, masks and head counts, shared by the planner's tests and the distributed ones."""

import math
from itertools import pairwise

from sp_attn import Layout

HEAD_COUNTS = [(1, 1), (2, 2), (2, 1), (3, 3), (4, 2), (5, 5), (6, 1), (8, 8), (9, 3), (12, 2), (12, 12), (16, 4)]


def spelled(ranges):
    return [index for start, stop in ranges for index in range(start, stop)]


def cuts(rng, length, pieces):
    """Boundaries from 0 to `length`; pieces may be empty."""
    return [0, *sorted(rng.randint(0, length) for _ in range(pieces - 1)), length]


def random_layout(rng, length, size, documents=None, nested=False):
    kinds = ["contiguous", "zigzag", "from_lengths", "from_ranges", "replicated"]
    kind = rng.choice(kinds + ([] if nested else ["concat", "concat"]) + ["balanced"] * 3 * bool(documents))
    if kind == "from_lengths":
        return Layout.from_lengths([stop - start for start, stop in pairwise(cuts(rng, length, size))])
    if kind == "from_ranges":
        ranges = [[] for _ in range(size)]
        for run in pairwise(cuts(rng, length, rng.randint(1, 3 * size))):
            rng.choice(ranges).append(run)
        return Layout.from_ranges(ranges)
    if kind == "concat":
        runs = pairwise(cuts(rng, length, rng.randint(2, 3)))
        return Layout.concat(*(random_layout(rng, stop - start, size, nested=True) for start, stop in runs))
    return Layout.balanced(documents) if kind == "balanced" else getattr(Layout, kind)(length)


def random_window(rng, length):
    def side():
        return rng.choice([-1, 0, rng.randint(0, 4), rng.randint(0, length + 2)])

    return (side(), side()) if rng.random() < 0.4 else (-1, -1)


def tile_edge(rng):
    """A length with any remainder of a 128-token tile; often that of a smaller tile, or one beside it."""
    remainder = rng.choice([64, rng.choice([16, 32, 64, 96, 128]) + rng.randint(-1, 1), rng.randint(1, 128)])
    return rng.choice([0, 128]) + remainder


def random_flaw(rng, length, lowest):
    """("k" or "v", a number that is not finite or whose scores are not, the slice of tokens that hold it)."""
    keys = [("k", number) for number in (-math.inf, -math.inf, lowest, lowest, math.nan, math.nan, math.inf)]
    tensor, number = rng.choice([*keys, ("v", math.nan), ("v", math.inf), ("v", -math.inf)])
    start = rng.choice([0, length // 2, length - 1, rng.randrange(length)])
    return tensor, number, slice(start, start + rng.choice([1, rng.randint(1, length), length]))


def all_strategies(size):
    """(strategy, degree) pairs, with every degree that makes a true hybrid."""
    hybrids = [("hybrid", degree) for degree in range(2, size) if size % degree == 0]
    return [("ulysses", None), ("ring", None), ("gather", None), *hybrids]
