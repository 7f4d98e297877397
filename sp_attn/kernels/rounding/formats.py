"""The two 8-bit formats, and the rules that both versions of the kernels follow."""

from typing import NamedTuple

import torch
from torch import Tensor

from sp_attn.plan.rounding import WORD, Row

DTYPES = {"int8": torch.int8, "fp8": torch.float8_e4m3fn}
LARGEST = {"int8": 127.0, "fp8": 448.0}
SMALLEST_SCALE = 2.0**-120  # its reciprocal is finite

# A mean is taken off only if it lies this many standard errors from zero. So a few huge tokens set none. And 16-bit
# values lie on a grid: a tiny shift would make their ties round one way, an error that does not average out.
LEAST_STANDARD_ERRORS = 4.0

# Attention rounds its weights to FP8 a tile of keys at a time, with the tile's largest weight at `TOP_WEIGHT`.
TILE_KEYS = 128
TOP_WEIGHT = 256.0
DEEPEST_LEVEL = 40.0  # of a tile below its row's peak, in base 2. It keeps the sums within fp32's range


class Lookup(NamedTuple):
    """Finds a tensor's rows and heads in the statistics."""

    documents: Tensor | None  # int32 [rows]; None: there is one
    first_head: int
    heads_per_kv_head: int  # 1 for k and v


def values_of(rounded: Tensor, row: Row) -> Tensor:
    """In fp32, times the rows' own scales if they have any."""
    values = rounded[..., : row.dim].view(DTYPES[row.format]).float()
    return values * word_of(rounded, row.tail_at) if row.scale_at is None else values


def shifts_of(rounded: Tensor, row: Row) -> Tensor:
    return word_of(rounded, row.nbytes - WORD)


def word_of(rounded: Tensor, offset: int) -> Tensor:
    """A view, fp32 [batch, tokens, heads, 1]."""
    return rounded[..., offset : offset + WORD].view(torch.float32)


def looked_up(statistics: Tensor, lookup: Lookup, rows: slice, heads: range, start: int, length: int) -> Tensor:
    """fp32 [batch, rows or 1, heads, length], from `start` of each row's and head's statistics."""
    in_whole = torch.arange(heads.start, heads.stop, device=statistics.device) + lookup.first_head
    found = statistics[:, :, in_whole // lookup.heads_per_kv_head, start : start + length].float()
    return found if lookup.documents is None else found[:, lookup.documents[rows]]
