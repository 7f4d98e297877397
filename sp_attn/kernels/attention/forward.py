"""The forward kernel: each program owns a query tile and folds K/V tiles into a running softmax."""

import triton
import triton.language as tl

from sp_attn.kernels.attention.operands import load_key_mask, load_tile, padded, store_tile
from sp_attn.kernels.attention.scores import LN_2, tanh
from sp_attn.kernels.attention.walk import open_walk, visible, walked_start


@triton.jit(do_not_specialize=["key_mask", "mask_batch", "mask_head", "rows", "keys", "heads", "group"])
def forward_kernel(
    q: tl.tuple,
    k: tl.tuple,
    v: tl.tuple,
    out: tl.tuple,
    lse: tl.tensor,  # [batch, heads, rows], dense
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
    V: tl.constexpr,
) -> None:
    batch, head, row_start, counts, walk = open_walk(tiles, rows, heads, V)
    kv_head = head // group
    owned = (batch, head, row_start, rows)
    q_tile = load_tile(q, owned, None, V.owned, V.head_dim)

    # A finite floor spares rows that have seen no key yet the NaN of inf - inf.
    peak = tl.full([V.owned], -1e38, tl.float32)
    total = tl.full([V.owned], 0.0, tl.float32)
    acc = tl.full([V.owned, padded(V.value_dim)], 0.0, tl.float32)
    for PARTIAL in tl.static_range(2):
        for step in range(counts[PARTIAL]):
            start = walked_start(walk, step, PARTIAL, V)
            at = (batch, kv_head, start, keys)
            keep = None
            if key_mask is not None:
                keep = load_key_mask(key_mask + batch * mask_batch + head * mask_head, start, keys, V.walked)
            k_tile = load_tile(k, at, None, V.walked, V.head_dim)
            scores = tl.dot(q_tile, k_tile.T, input_precision="ieee")
            if V.softcap:
                scores = tanh(scores * squeeze)

            if PARTIAL or V.negative_scale or key_mask is not None:
                scores *= gain
                if PARTIAL:
                    scores = tl.where(visible(walk, start, V), scores, -float("inf"))
                if key_mask is not None:
                    scores = tl.where(keep[None, :], scores, -float("inf"))
                new_peak = tl.maximum(peak, tl.max(scores, 1))
                weights = tl.exp2(scores - new_peak[:, None])
            else:  # the gain and the shift are one fused multiply-add
                new_peak = tl.maximum(peak, tl.max(scores, 1) * gain)
                weights = tl.exp2(scores * gain - new_peak[:, None])

            decay = tl.exp2(peak - new_peak)
            peak = new_peak
            total = total * decay + tl.sum(weights, 1)
            v_tile = load_tile(v, at, keep, V.walked, V.value_dim)
            acc = tl.dot(weights.to(v_tile.dtype), v_tile, acc * decay[:, None], input_precision="ieee")

    empty = total == 0
    total = tl.where(empty, 1.0, total)
    store_tile(out, owned, acc * (1 / total)[:, None], V.owned, V.value_dim)
    positions = row_start + tl.arange(0, V.owned)
    row_lse = tl.where(empty, -float("inf"), (peak + tl.log2(total)) * LN_2)
    tl.store(lse + (batch * heads + head).to(tl.int64) * rows + positions, row_lse, positions < rows)
