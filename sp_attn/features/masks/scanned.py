"""Masks that are given pair by pair. They are read a few rows at a time, to find their outline.

Rows with a simple outline become the stripes that slices would give. The others are cut into tiles, which are empty,
full or patterned, and their bits are kept as the mask's pattern.
"""

from collections.abc import Callable, Iterator
from itertools import groupby, pairwise

import torch
from torch import Tensor
from torch.nn.functional import pad

from sp_attn.plan.geometry.striped_mask import PATTERN_WORD
from sp_attn.plan.geometry.stripes import Edge, KeyRun, Stripe, tidied
from sp_attn.support.limits import Limit

TILE = 128
# In a tile's rows. Each run, and each turn back of an edge, may cost a kernel call.
_MOST_RUNS = 8
_MOST_TURNS = 8
_EMPTY, _PATTERNED, _FULL = range(3)


def scan(rows_of: Callable[[int, int], Tensor], q_len: int, kv_len: int) -> tuple[list[Stripe], Tensor | None]:
    """The stripes and, if they need one, the pattern. `rows_of(start, stop)` is bool [stop - start, kv_len]."""
    Limit.MASK_PAIRS.check(q_len * kv_len)
    pattern: Tensor | None = None

    def all_stripes() -> Iterator[Stripe]:
        nonlocal pattern
        for start in range(0, q_len if kv_len else 0, TILE):
            stop = min(start + TILE, q_len)
            visible = rows_of(start, stop)
            if (edges := _simple_edges(visible)) is not None:
                yield from _of_edges(edges, start)
                continue
            words = _as_words(visible)
            if pattern is None:
                pattern = words.new_zeros(q_len, words.shape[1])
            pattern[start:stop] = words
            yield Stripe(start, stop, _tile_runs(visible))

    found = tidied(all_stripes())
    return found, pattern if any(run.patterned for stripe in found for run in stripe.runs) else None


def _simple_edges(visible: Tensor) -> list[list[int]] | None:
    """For each row, the keys at which its runs start and stop. None if the outline is not simple."""
    changes = pad(visible, (1, 0)) ^ pad(visible, (0, 1))
    if changes.count_nonzero() > 2 * _MOST_RUNS * len(visible):
        return None
    edges: list[list[int]] = [[] for _ in range(len(visible))]
    for row, key in changes.nonzero().tolist():
        edges[row].append(key)
    turns = sum(len(a) != len(b) or any(map(int.__gt__, a, b)) for a, b in pairwise(edges))
    return edges if turns <= _MOST_TURNS and max(map(len, edges)) <= 2 * _MOST_RUNS else None


def _of_edges(edges: list[list[int]], first_row: int) -> Iterator[Stripe]:
    steps = [_slopes(a, b) for a, b in pairwise(edges)]  # from each row to the next
    start = 0
    while start < len(edges):
        slopes, stop = steps[start] if start < len(steps) else None, start + 1
        while slopes is not None and stop < len(edges) and steps[stop - 1] == slopes:
            stop += 1
        row, keys = first_row + start, edges[start]
        ends = [Edge(key - slope * row, slope) for key, slope in zip(keys, slopes or [0] * len(keys), strict=True)]
        yield Stripe(row, first_row + stop, tuple(map(KeyRun, ends[::2], ends[1::2])))
        start = stop


def _slopes(upper: list[int], lower: list[int]) -> list[int] | None:
    if len(upper) != len(lower):
        return None
    slopes = [b - a for a, b in zip(upper, lower, strict=True)]
    return slopes if set(slopes) <= {0, 1} else None


def _tile_runs(visible: Tensor) -> tuple[KeyRun, ...]:
    keys = visible.shape[1]
    padding = 0, -keys % TILE
    some = pad(visible.any(0), padding).view(-1, TILE).any(1)
    every = pad(visible.all(0), padding, value=True).view(-1, TILE).all(1)
    runs, start = [], 0
    for kind, tiles in groupby((some.int() + every.int()).tolist()):
        stop = min(start + TILE * len(list(tiles)), keys)
        if kind != _EMPTY:
            runs.append(KeyRun(Edge(start), Edge(stop), patterned=kind == _PATTERNED))
        start = stop
    return tuple(runs)


def _as_words(visible: Tensor) -> Tensor:
    bits = pad(visible, (0, -visible.shape[1] % PATTERN_WORD)).unflatten(1, (-1, PATTERN_WORD)).int()
    return (bits << torch.arange(PATTERN_WORD, dtype=torch.int32, device=bits.device)).sum(2, dtype=torch.int32)
