"""The forward kernel: each program owns a query tile and folds K/V tiles into a softmax.

A softmax may be shifted by any value, and bf16 has the exponent range of fp32. So with `fixed_peak` a row's
largest logit is followed only over the first few tiles, and the rest need neither a maximum nor a rescaling.
In the rare case that a later logit is too far above that peak, the program starts again and follows it.
"""

import triton
import triton.language as tl

from sp_attn.kernels.attention.operands import load_key_mask, load_owned, load_tile, padded
from sp_attn.kernels.attention.pairs import kept, positions_of, shown
from sp_attn.kernels.attention.results import store_output
from sp_attn.kernels.attention.scores import LN_2, tanh
from sp_attn.kernels.attention.walk import open_walk, visible, walked_start

_LARGEST_TOTAL = tl.constexpr(2.0**96)  # 66 above the peak in natural logits; leaves 2^32 for the values


@triton.jit
def _scores(q_tile: tl.tensor, k: tl.tuple, at: tl.tuple, squeeze: tl.tensor, V: tl.constexpr) -> tl.tensor:
    """A tile's logits, but for the gain."""
    scores = tl.dot(q_tile, load_tile(k, at, None, V.walked, V.head_dim).T, input_precision="ieee")
    if V.softcap:
        scores = tanh(scores * squeeze, V.exact_tanh)
    return scores


@triton.jit
def _fold(
    state: tl.tuple,
    q_tile: tl.tensor,
    sources: tl.tuple,
    mask_row: tl.tensor,
    pairs: tl.tuple,
    owned: tl.tuple,
    factors: tl.tuple,
    walk: tl.tuple,
    partial: tl.tensor,
    full: tl.tensor,
    PARTIAL: tl.constexpr,
    V: tl.constexpr,
) -> tuple:
    """Fold the first `partial` and `full` tiles, following each row's largest logit.

    `PARTIAL` says that there may be partial ones, and then all are masked.
    """
    peak, total, acc = state
    k, v, batch, kv_head, keys = sources
    gain, squeeze = factors
    if pairs is not None:
        row_positions = positions_of(pairs.rows, owned[2], owned[3], V.owned)[:, None]
    for step in range(partial + full):
        start = walked_start(walk, step - partial, False, V)
        if PARTIAL:
            start = tl.where(step < partial, walked_start(walk, step, True, V), start)
        at = (batch, kv_head, start, keys)
        keep = None if mask_row is None else load_key_mask(mask_row, start, keys, V.walked)
        scores = _scores(q_tile, k, at, squeeze, V)
        in_pattern = None
        if pairs is not None:
            key_positions = positions_of(pairs.keys, start, keys, V.walked)[None, :]
            if pairs.has_pattern:
                in_pattern = shown(pairs, row_positions, key_positions)
        if PARTIAL or V.negative_scale or keep is not None or in_pattern is not None:
            scores *= gain
            if PARTIAL:
                scores = tl.where(visible(walk, start, V), scores, -float("inf"))
            if keep is not None:
                scores = tl.where(keep[None, :], scores, -float("inf"))
            if in_pattern is not None:
                scores = tl.where(in_pattern, scores, -float("inf"))
            new_peak = tl.maximum(peak, tl.max(scores, 1))
            weights = tl.exp2(scores - new_peak[:, None])
        else:  # the gain and the shift are one fused multiply-add
            new_peak = tl.maximum(peak, tl.max(scores, 1) * gain)
            weights = tl.exp2(scores * gain - new_peak[:, None])

        decay = tl.exp2(peak - new_peak)
        peak = new_peak
        total = total * decay + tl.sum(weights, 1)
        if pairs is not None and pairs.has_dropout:
            weights = tl.where(kept(pairs, batch, owned[1], row_positions, key_positions), weights, 0.0)
        v_tile = load_tile(v, at, keep, V.walked, V.value_dim)
        acc = tl.dot(weights.to(v_tile.dtype), v_tile, acc * decay[:, None], input_precision="ieee")
    return peak, total, acc


@triton.jit
def _fold_at_fixed_peak(
    state: tl.tuple,
    q_tile: tl.tensor,
    sources: tl.tuple,
    factors: tl.tuple,
    walk: tl.tuple,
    first: tl.tensor,
    stop: tl.tensor,
    V: tl.constexpr,
) -> tuple:
    """Fold full tiles [first, stop) at a fixed peak. Returns the weights' exact and rounded totals, and acc.

    The largest weight is no longer exactly 1, so the output must be divided by the weights as rounded.
    """
    peak, total, acc = state
    k, v, batch, kv_head, keys = sources
    gain, squeeze = factors
    exact_sums = tl.full([V.owned, 8], 0.0, tl.float32)  # with 8 per row, each addition stays in its thread
    rounded_sums = tl.full([V.owned, 16], 0.0, tl.float32)  # the tensor cores add these more cheaply
    for step in range(first, stop):
        at = (batch, kv_head, walked_start(walk, step, False, V), keys)
        weights = tl.exp2(_scores(q_tile, k, at, squeeze, V) * gain - peak[:, None])
        rounded = weights.to(q_tile.dtype)
        acc = tl.dot(rounded, load_tile(v, at, None, V.walked, V.value_dim), acc, input_precision="ieee")
        exact_sums += tl.sum(weights.reshape(V.owned, V.walked // 8, 8), 1)
        shares = tl.full([V.walked, 16], 1 / 16, rounded.dtype)
        rounded_sums = tl.dot(rounded, shares, rounded_sums, input_precision="ieee")
    return total + tl.sum(exact_sums, 1), total + tl.sum(rounded_sums, 1), acc


@triton.jit(do_not_specialize=["key_mask", "mask_batch", "mask_head", "rows", "keys", "heads", "group"])
def forward_kernel(
    q: tl.tuple,
    k: tl.tuple,
    v: tl.tuple,
    out: tl.tuple,
    lse: tl.tensor,  # [batch, heads, tokens], dense
    tiles: tl.tuple,
    key_mask: tl.tensor,  # or None; with a mask, `v` is `Strided`
    mask_batch: tl.int64,
    mask_head: tl.int64,
    rows: tl.int32,
    keys: tl.int32,
    heads: tl.int32,
    group: tl.int32,
    gain: tl.float32,
    squeeze: tl.float32,
    pairs: tl.tuple,  # or None
    V: tl.constexpr,
) -> None:
    batch, head, row_start, counts, walk = open_walk(tiles, rows, heads, V)
    kv_head = head // group
    owned = (batch, head, row_start, rows)
    q_tile = load_owned(q, owned, V.head_dim, 0, V)

    full, partial = counts
    sources = (k, v, batch, kv_head, keys)
    mask_row = None
    if key_mask is not None:
        mask_row = key_mask + batch * mask_batch + head * mask_head
    # A finite floor spares rows that have seen no key yet the NaN of inf - inf.
    fresh = (
        tl.full([V.owned], -1e38, tl.float32),
        tl.full([V.owned], 0.0, tl.float32),
        tl.full([V.owned, padded(V.value_dim)], 0.0, tl.float32),
    )
    factors = (gain, squeeze)
    # A key mask or a pattern may hide all of the first tiles, and fp16 weights overflow too soon.
    if V.fixed_peak and key_mask is None and pairs is None and q_tile.dtype != tl.float16:
        peak, total, acc = fresh
        divisor = total
        followed = tl.minimum(full, 1)  # one full tile gives every row a peak
        pending = partial + full > 0
        while pending:
            state = _fold(fresh, q_tile, sources, mask_row, pairs, owned, factors, walk, partial, followed, True, V)
            peak = state[0]
            total, divisor, acc = _fold_at_fixed_peak(state, q_tile, sources, factors, walk, followed, full, V)
            pending = (tl.max((total > _LARGEST_TOTAL).to(tl.int32)) != 0) & (followed < full)
            followed = full
    else:
        state = _fold(fresh, q_tile, sources, mask_row, pairs, owned, factors, walk, partial, 0, True, V)
        peak, total, acc = _fold(state, q_tile, sources, mask_row, pairs, owned, factors, walk, 0, full, False, V)
        divisor = total

    acc *= tl.where(total == 0, 0.0, 1 / divisor)[:, None]
    if pairs is not None:
        acc *= pairs.gain
    store_output(out, lse, tiles, owned, heads, acc, (peak + tl.log2(total)) * LN_2, V)
