"""A tile of a mask's pattern, and of dropout. `kernels/pairs.py` defines both."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from sp_attn.kernels.pairs import MULTIPLIERS, Pairs
from sp_attn.plan.geometry.striped_mask import PATTERN_WORD

_FIRST_MULTIPLIER, _SECOND_MULTIPLIER = map(tl.constexpr, MULTIPLIERS)
_WORD = tl.constexpr(PATTERN_WORD)


class PairTables(NamedTuple):
    """`Pairs`, as the kernels take it. Triton cannot compile a None in a tuple, so `rows` stands in for one."""

    rows: Tensor
    keys: Tensor
    has_pattern: tl.constexpr
    pattern: Tensor
    words: int  # in a row of the pattern
    has_dropout: tl.constexpr
    seed: Tensor
    first_head: int
    threshold: int
    gain: float


def tables_of(pairs: Pairs) -> PairTables:
    pattern = pairs.rows if pairs.pattern is None else pairs.pattern
    return PairTables(
        rows=pairs.rows,
        keys=pairs.keys,
        has_pattern=tl.constexpr(pairs.pattern is not None),
        pattern=pattern,
        words=pattern.stride(0),
        has_dropout=tl.constexpr(pairs.seed is not None),
        seed=pairs.rows if pairs.seed is None else pairs.seed,
        first_head=pairs.first_head,
        threshold=pairs.threshold,
        gain=pairs.gain,
    )


@triton.jit
def positions_of(table: tl.tensor, start: tl.tensor, length: tl.tensor, TILE: tl.constexpr) -> tl.tensor:
    """Padding repeats the last token, so that it stays inside the pattern."""
    return tl.load(table + tl.minimum(start + tl.arange(0, TILE), length - 1))


@triton.jit
def shown(pairs: tl.tuple, rows: tl.tensor, keys: tl.tensor) -> tl.tensor:
    """`rows` and `keys` are positions: one a column, and the other a row."""
    words = tl.load(pairs.pattern + rows.to(tl.int64) * pairs.words + keys // _WORD)
    return (words >> (keys % _WORD)) & 1 != 0


@triton.jit
def kept(pairs: tl.tuple, batch: tl.tensor, head: tl.tensor, rows: tl.tensor, keys: tl.tensor) -> tl.tensor:
    head += pairs.first_head
    of_row = _mix(_mix(_mix(tl.load(pairs.seed) + batch) + head) + rows)
    of_key = _mix(_mix(_mix(tl.load(pairs.seed + 1) + batch) + head) + keys)
    return _mix(of_row ^ of_key) >= pairs.threshold


@triton.jit
def _mix(word: tl.tensor) -> tl.tensor:
    x = word.to(tl.uint32, bitcast=True)
    x = (x ^ (x >> 16)) * _FIRST_MULTIPLIER
    x = (x ^ (x >> 13)) * _SECOND_MULTIPLIER
    return (x ^ (x >> 16)).to(tl.int32, bitcast=True)
