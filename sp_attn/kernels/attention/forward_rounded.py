"""The forward in 8 bits: q times k in INT8 or FP8, and the weights times V in FP8.

Tensor cores sum FP8 products with few bits, so each tile's product starts from zero and is added up in fp32.
FP8 has little range, so a tile's weights are measured from its own largest logit, its `level`, and not from the row's.
"""

import math

import triton
import triton.language as tl

from sp_attn.kernels.attention.arrange import load_values, load_words, padded_bytes
from sp_attn.kernels.attention.operands import load_key_mask
from sp_attn.kernels.attention.pairs import positions_of, shown
from sp_attn.kernels.attention.scores import LN_2, tanh
from sp_attn.kernels.attention.walk import open_walk, visible, walked_start
from sp_attn.kernels.rounding.casts import dot, to_fp8
from sp_attn.kernels.rounding.formats import DEEPEST_LEVEL, TOP_WEIGHT

_LOG2_TOP_WEIGHT = tl.constexpr(math.log2(TOP_WEIGHT))
_DEEPEST_LEVEL = tl.constexpr(DEEPEST_LEVEL)


@triton.jit
def _fold(
    state: tl.tuple,
    queries: tl.tuple,
    sources: tl.tuple,
    mask_row: tl.tensor,
    pairs: tl.tuple,
    owned: tl.tuple,
    walk: tl.tuple,
    count: tl.tensor,
    PARTIAL: tl.constexpr,
    V: tl.constexpr,
) -> tuple:
    """Fold the walk's partial tiles, or its full ones. `total` and `acc` are relative to the latest `level`."""
    peak, level, total, acc = state
    q_tile, row_gain, row_shift, cap = queries
    k, v, scales, batch_head, keys = sources
    if pairs is not None:
        row_positions = positions_of(pairs.rows, owned[2], owned[3], V.owned)[:, None]
    for step in range(count):
        start = walked_start(walk, step, PARTIAL, V)
        k_tile = k.load([batch_head, start, 0]).reshape(V.walked, padded_bytes(V.head_dim))
        scores = dot(q_tile, k_tile.T) * tl.load(scales + start + tl.arange(0, V.walked))[None, :]
        if PARTIAL or V.softcap or mask_row is not None or pairs is not None:
            scores *= row_gain[:, None]
            if V.softcap:
                scores = tanh(scores + row_shift[:, None], V.exact_tanh) * cap
            if PARTIAL:
                scores = tl.where(visible(walk, start, V), scores, -float("inf"))
            if mask_row is not None:
                scores = tl.where(load_key_mask(mask_row, start, keys, V.walked)[None, :], scores, -float("inf"))
            if pairs is not None:
                key_positions = positions_of(pairs.keys, start, keys, V.walked)[None, :]
                scores = tl.where(shown(pairs, row_positions, key_positions), scores, -float("inf"))
            top = tl.max(scores, 1)
            peak = tl.maximum(peak, top)
            new_level = tl.maximum(top, peak - _DEEPEST_LEVEL) - _LOG2_TOP_WEIGHT
            weights = tl.exp2(scores - new_level[:, None])
        else:  # the gain and the level are one fused multiply-add
            top = tl.max(scores, 1) * row_gain
            peak = tl.maximum(peak, top)
            new_level = tl.maximum(top, peak - _DEEPEST_LEVEL) - _LOG2_TOP_WEIGHT
            weights = tl.exp2(scores * row_gain[:, None] - new_level[:, None])

        decay = tl.exp2(level - new_level)
        level = new_level
        total = total * decay + tl.sum(weights, 1)
        v_tile = v.load([batch_head, 0, start]).reshape(padded_bytes(V.value_dim), V.walked)
        acc = tl.fma(acc, decay[:, None], dot(to_fp8(weights), v_tile.T))
    return peak, level, total, acc


@triton.jit(do_not_specialize=["key_mask", "mask_batch", "mask_head", "rows", "keys", "heads", "group"])
def rounded_forward_kernel(
    q: tl.tuple,
    q_scales: tl.tuple,  # or None, if they are part of the keys'
    q_shifts: tl.tuple,  # or None, without a softcap
    k: tl.tensor,  # these three are `arrange_kernel`'s
    v: tl.tensor,
    k_scales: tl.tensor,
    out: tl.tuple,
    lse: tl.tensor,  # [batch, heads, tokens], dense
    tiles: tl.tuple,
    key_mask: tl.tensor,  # or None
    mask_batch: tl.int64,
    mask_head: tl.int64,
    rows: tl.int32,
    keys: tl.int32,
    heads: tl.int32,
    group: tl.int32,
    gain: tl.float32,
    squeeze: tl.float32,
    pairs: tl.tuple,  # or None; only a pattern
    V: tl.constexpr,
) -> None:
    batch, head, row_start, counts, walk = open_walk(tiles, rows, heads, V)
    owned = (batch, head, row_start, rows)
    row_gain = tl.full([V.owned], 1.0, tl.float32) * (squeeze if V.softcap else gain)
    row_shift = row_gain
    if q_shifts is not None:
        row_shift = row_gain * load_words(q_shifts, owned, tl.arange(0, V.owned))
    if q_scales is not None:
        row_gain *= load_words(q_scales, owned, tl.arange(0, V.owned))
    queries = (load_values(q, owned, tl.arange(0, V.owned), V.head_dim), row_gain, row_shift, gain)

    batch_head = (batch * heads + head) // group
    scales = k_scales + batch_head.to(tl.int64) * tl.cdiv(keys, V.walked) * V.walked
    sources = (k, v, scales, batch_head, keys)
    mask_row = None
    if key_mask is not None:
        mask_row = key_mask + batch * mask_batch + head * mask_head
    # A finite floor spares rows that have seen no key yet the NaN of inf - inf.
    floor = tl.full([V.owned], -1e38, tl.float32)
    acc = tl.full([V.owned, padded_bytes(V.value_dim)], 0.0, tl.float32)
    state = (floor, floor, tl.full([V.owned], 0.0, tl.float32), acc)
    full, partial = counts
    state = _fold(state, queries, sources, mask_row, pairs, owned, walk, partial, True, V)
    _, level, total, acc = _fold(state, queries, sources, mask_row, pairs, owned, walk, full, False, V)

    acc *= tl.where(total == 0, 0.0, 1 / total)[:, None]
    tokens = (row_start + tl.arange(0, V.owned)).to(tl.int64)
    columns = tl.arange(0, padded_bytes(V.value_dim))[None, :]
    in_out = out.base + batch.to(tl.int64) * out.batch_stride + head.to(tl.int64) * out.head_stride
    inside = (tokens < rows)[:, None] & (columns < V.value_dim)
    tl.store(in_out + tokens[:, None] * out.token_stride + columns, acc.to(out.base.dtype.element_ty), inside)
    tl.store(lse + (batch * heads + head).to(tl.int64) * rows + tokens, (level + tl.log2(total)) * LN_2, tokens < rows)
