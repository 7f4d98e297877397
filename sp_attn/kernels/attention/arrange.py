"""Reading rounded rows, and copying K and V to where tensor cores can read them: in 8 bits, they cannot transpose V."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from sp_attn.kernels.attention.operands import Strided, strided
from sp_attn.kernels.rounding.formats import TILE_KEYS, word_of
from sp_attn.plan.rounding import WORD, Rounding

_WORD = tl.constexpr(WORD)
_TILE = tl.constexpr(TILE_KEYS)


class Arranged(NamedTuple):
    """Keys are padded to whole tiles, and dims to `padded_bytes`."""

    row_scales: Tensor | None  # [batch, rows, heads, 1]; None: they are part of the keys'
    k: Tensor  # [batch, kv_heads, keys, head_dim]
    transposed_v: Tensor  # [batch, kv_heads, value_dim, keys]
    key_scales: Tensor  # [batch, kv_heads, keys]


def arrange(
    q: Tensor, k: Tensor, v: Tensor, head_scales: tuple[Tensor, Tensor] | None, rounding: Rounding, interleaved: bool
) -> Arranged:
    """With `interleaved`, V's keys are in the order in which the Hopper kernel's threads hold their weights."""
    batch, keys, kv_heads, _ = k.shape
    if head_scales is None:
        row_scales, scales = word_of(q, rounding.row("q").tail_at), word_of(k, rounding.row("k").tail_at)
    else:
        row_scales, scales = None, (head_scales[0] * head_scales[1])[:, None, :, None].expand(-1, keys, -1, -1)
    tiles = -(-keys // TILE_KEYS)
    results = (
        k.new_empty(batch, kv_heads, tiles * TILE_KEYS, padded_bytes.fn(rounding.head_dim)),
        v.new_empty(batch, kv_heads, padded_bytes.fn(rounding.value_dim), tiles * TILE_KEYS),
        k.new_empty(batch, kv_heads, tiles * TILE_KEYS, dtype=torch.float32),
    )
    with torch.cuda.device(k.get_device()):  # does nothing for the CPU's index of -1
        arrange_kernel[(batch * kv_heads * tiles,)](
            *(in_words(k), in_words(v), strided(scales)),
            *results,
            *(keys, kv_heads, tiles, rounding.head_dim, rounding.value_dim, interleaved),
            num_warps=8,
        )
    return Arranged(row_scales, *results)


def in_words(x: Tensor) -> Strided:
    """Strides in words tell the compiler how a rounded tensor's rows are aligned."""
    return Strided(x, *(stride // WORD for stride in x.stride()[:3]))


@triton.constexpr_function
def padded_bytes(dim: int) -> int:
    """The width of a tile that holds `dim` columns. Tensor cores take 32 bytes at a time."""
    return max(32, 1 << (dim - 1).bit_length())


@triton.jit
def load_values(x: tl.tuple, at: tl.tuple, offsets: tl.tensor, DIM: tl.constexpr) -> tl.tensor:
    """Of a rounded tensor `in_words`."""
    batch, head, start, length = at
    tokens = (start + offsets).to(tl.int64)[:, None]
    columns = tl.arange(0, padded_bytes(DIM))[None, :]
    base = tl.multiple_of(x.base + (batch.to(tl.int64) * x.batch_stride + head.to(tl.int64) * x.head_stride) * _WORD, 4)
    return tl.load(base + tokens * x.token_stride * _WORD + columns, (tokens < length) & (columns < DIM), 0.0)


@triton.jit
def load_words(x: tl.tuple, at: tl.tuple, offsets: tl.tensor) -> tl.tensor:
    """Of a `Strided` tensor with one number in each row."""
    batch, head, start, length = at
    tokens = (start + offsets).to(tl.int64)
    base = x.base + batch.to(tl.int64) * x.batch_stride + head.to(tl.int64) * x.head_stride
    return tl.load(base + tokens * x.token_stride, tokens < length, 1.0).to(tl.float32)


@triton.jit(do_not_specialize=["keys", "kv_heads", "tiles"])
def arrange_kernel(
    k: tl.tuple,
    v: tl.tuple,
    scales: tl.tuple,
    dense_k: tl.tensor,
    transposed_v: tl.tensor,
    dense_scales: tl.tensor,
    keys: tl.int32,
    kv_heads: tl.int32,
    tiles: tl.int32,
    HEAD_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    INTERLEAVED: tl.constexpr,
) -> None:
    batch_head = (tl.program_id(0) // tiles).to(tl.int64)
    start = tl.program_id(0) % tiles * _TILE
    at = (batch_head // kv_heads, batch_head % kv_heads, start, keys)
    padded_keys = tiles.to(tl.int64) * _TILE
    slots = tl.arange(0, _TILE)
    offsets = slots  # the key in each of V's slots
    if INTERLEAVED:  # 0, 1, 8, 9, 2, 3, 10, 11 and so on
        offsets = slots // 16 * 16 + slots // 2 % 2 * 8 + slots // 4 % 4 * 2 + slots % 2

    k_rows = batch_head * padded_keys + start + offsets
    in_k = k_rows[:, None] * padded_bytes(HEAD_DIM) + tl.arange(0, padded_bytes(HEAD_DIM))[None, :]
    tl.store(dense_k + in_k, load_values(k, at, offsets, HEAD_DIM))

    # A NaN in V would survive a weight of zero. In the key's scale, it reaches only the rows that see it.
    values = load_values(v, at, offsets, VALUE_DIM)
    has_nan = tl.max((values & 0x7F).to(tl.int32), 1) == 0x7F
    tl.store(dense_scales + k_rows, tl.where(has_nan, float("nan"), load_words(scales, at, offsets)))
    v_rows = batch_head * padded_bytes(VALUE_DIM) + tl.arange(0, padded_bytes(VALUE_DIM))
    in_v = v_rows[None, :] * padded_keys + (start + slots)[:, None]
    tl.store(transposed_v + in_v, tl.where(has_nan[:, None], 0, values).to(tl.uint8))
