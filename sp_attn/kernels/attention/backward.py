"""The backward kernels. Each gradient element is summed by one program, so results repeat bit for bit.

`dq_kernel` runs first and leaves two statistics per row for `dkdv_kernel`: the LSE in base 2, and
delta = out . dout. They are laid out [batch, heads, LSE and delta, padded rows].
"""

import triton
import triton.language as tl

from sp_attn.kernels.attention.operands import load_key_mask, load_owned, load_tile, padded
from sp_attn.kernels.attention.pairs import kept, positions_of, shown
from sp_attn.kernels.attention.results import load_output, store_gradient
from sp_attn.kernels.attention.scores import LOG2_E, tanh
from sp_attn.kernels.attention.walk import meets_any, open_walk, visible, walked_queries, walked_start

_LENGTHS = ["key_mask", "mask_batch", "mask_head", "rows", "keys", "heads", "group"]


@triton.jit
def _score_gradients(
    dots: tl.tensor,
    dweights: tl.tensor,
    lse: tl.tensor,
    delta: tl.tensor,
    factors: tl.tuple,
    in_band: tl.tensor,
    keep: tl.tensor,
    pairs: tl.tuple,
    where: tl.tuple,
    V: tl.constexpr,
) -> tuple:
    """A tile's softmax weights, and the gradient of its scaled dots. Either mask may be None.

    With `pairs`, `where` is the tile's (batch row, head, positions of rows, positions of keys). The weights that are
    returned lack dropout's gain, which could overflow fp16.
    """
    gain, squeeze = factors
    if V.softcap:
        dots = tanh(dots * squeeze, V.exact_tanh)
    weights = tl.exp2(dots * gain - lse)
    if in_band is not None:
        weights = tl.where(in_band, weights, 0.0)
    if pairs is not None and pairs.has_pattern:
        weights = tl.where(shown(pairs, where[2], where[3]), weights, 0.0)
    if pairs is not None and pairs.has_dropout:
        survives = kept(pairs, where[0], where[1], where[2], where[3])
        ddots = weights * (tl.where(survives, dweights * pairs.gain, 0.0) - delta)
        weights = tl.where(survives, weights, 0.0)
    else:
        ddots = weights * (dweights - delta)
    if V.softcap:
        ddots *= 1 - dots * dots
    if keep is not None:  # selected last, since a masked key may have made either one NaN
        weights = tl.where(keep, weights, 0.0)
        ddots = tl.where(keep, ddots, 0.0)
    return weights, ddots


@triton.jit(do_not_specialize=[*_LENGTHS, "lse", "lse_batch", "lse_head", "lse_row"])
def dq_kernel(
    q: tl.tuple,
    k: tl.tuple,
    v: tl.tuple,
    dout: tl.tuple,
    out: tl.tuple,
    dq: tl.tuple,
    lse: tl.tensor,
    lse_batch: tl.int64,
    lse_head: tl.int64,
    lse_row: tl.int64,
    stats: tl.tensor,
    padded_rows: tl.int32,
    tiles: tl.tuple,
    key_mask: tl.tensor,  # or None; with a mask, `k` is `Strided`
    mask_batch: tl.int64,
    mask_head: tl.int64,
    rows: tl.int32,
    keys: tl.int32,
    heads: tl.int32,
    group: tl.int32,
    gain: tl.float32,
    squeeze: tl.float32,
    scale: tl.float32,
    pairs: tl.tuple,  # or None
    V: tl.constexpr,
) -> None:
    batch, head, row_start, counts, walk = open_walk(tiles, rows, heads, V)
    kv_head = head // group
    owned = (batch, head, row_start, rows)
    q_tile = load_owned(q, owned, V.head_dim, 0, V)
    dout_tile = load_owned(dout, owned, V.value_dim, 1, V)
    out_tile, tokens = load_output(out, tiles, owned, V)

    # An LSE of +inf gives gap rows and padding zero weight, even in tiles that are not masked.
    positions = row_start + tl.arange(0, V.owned)
    live = (positions < rows) & meets_any(walk, V)
    lse += batch.to(tl.int64) * lse_batch + head.to(tl.int64) * lse_head
    row_lse = tl.load(lse + tokens.to(tl.int64) * lse_row, live, other=float("inf")) * LOG2_E
    delta = tl.where(live, tl.sum(out_tile.to(tl.float32) * dout_tile.to(tl.float32), 1), 0.0)
    stats += (batch * heads + head).to(tl.int64) * 2 * padded_rows
    tl.store(stats + positions, row_lse)
    tl.store(stats + padded_rows + positions, delta)

    acc = tl.full([V.owned, padded(V.head_dim)], 0.0, tl.float32)
    for PARTIAL in tl.static_range(2):
        for step in range(counts[PARTIAL]):
            start = walked_start(walk, step, PARTIAL, V)
            at = (batch, kv_head, start, keys)
            keep = None
            if key_mask is not None:
                keep = load_key_mask(key_mask + batch * mask_batch + head * mask_head, start, keys, V.walked)
            k_tile = load_tile(k, at, keep, V.walked, V.head_dim)
            v_tile = load_tile(v, at, None, V.walked, V.value_dim)
            where = None
            if pairs is not None:
                row_positions = positions_of(pairs.rows, row_start, rows, V.owned)[:, None]
                where = (batch, head, row_positions, positions_of(pairs.keys, start, keys, V.walked)[None, :])
            _, ddots = _score_gradients(
                tl.dot(q_tile, k_tile.T, input_precision="ieee"),
                tl.dot(dout_tile, v_tile.T, input_precision="ieee"),
                row_lse[:, None],
                delta[:, None],
                (gain, squeeze),
                visible(walk, start, V) if PARTIAL else None,
                None if keep is None else keep[None, :],
                pairs,
                where,
                V,
            )
            acc = tl.dot(ddots.to(k_tile.dtype), k_tile, acc, input_precision="ieee")
    store_gradient(dq, tiles, owned, acc * scale, V.head_dim, V)


@triton.jit(do_not_specialize=_LENGTHS)
def dkdv_kernel(
    q: tl.tuple,
    k: tl.tuple,
    v: tl.tuple,
    dout: tl.tuple,
    dk: tl.tuple,
    dv: tl.tuple,
    stats: tl.tensor,
    padded_rows: tl.int32,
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
    scale: tl.float32,
    pairs: tl.tuple,  # or None
    V: tl.constexpr,
) -> None:
    batch, kv_head, key_start, counts, walk = open_walk(tiles, keys, heads // group, V)
    owned = (batch, kv_head, key_start, keys)
    k_tile = load_owned(k, owned, V.head_dim, 0, V)
    v_tile = load_owned(v, owned, V.value_dim, 1, V)

    dk_acc = tl.full([V.owned, padded(V.head_dim)], 0.0, tl.float32)
    dv_acc = tl.full([V.owned, padded(V.value_dim)], 0.0, tl.float32)
    for PARTIAL in tl.static_range(1 if V.slots else 2):  # a video tile's padded queries have an LSE of +inf
        # One loop over tiles and their query heads, so that the loads' pipeline fills only once.
        for step in range(counts[PARTIAL] * (1 if V.slots else group)):
            start, member = walked_queries(walk, step, rows, group, PARTIAL, V)
            head = kv_head * group + member
            at = (batch, head, start, rows)
            keep = None
            if key_mask is not None:
                mask_row = key_mask + batch * mask_batch + head * mask_head
                keep = load_key_mask(mask_row, key_start, keys, V.owned)[:, None]
            q_tile = load_tile(q, at, None, V.walked, V.head_dim)
            dout_tile = load_tile(dout, at, None, V.walked, V.value_dim)
            row_stats = stats + (batch * heads + head).to(tl.int64) * 2 * padded_rows
            row_stats += start + tl.arange(0, V.walked)
            where = None
            if pairs is not None:
                row_positions = positions_of(pairs.rows, start, rows, V.walked)[None, :]
                where = (batch, head, row_positions, positions_of(pairs.keys, key_start, keys, V.owned)[:, None])
            weights, ddots = _score_gradients(  # [keys, rows]
                tl.dot(k_tile, q_tile.T, input_precision="ieee"),
                tl.dot(v_tile, dout_tile.T, input_precision="ieee"),
                tl.load(row_stats)[None, :],
                tl.load(row_stats + padded_rows)[None, :],
                (gain, squeeze),
                visible(walk, start, V) if PARTIAL else None,
                keep,
                pairs,
                where,
                V,
            )
            dv_acc = tl.dot(weights.to(dout_tile.dtype), dout_tile, dv_acc, input_precision="ieee")
            dk_acc = tl.dot(ddots.to(q_tile.dtype), q_tile, dk_acc, input_precision="ieee")
    if pairs is not None:
        dv_acc *= pairs.gain
    store_gradient(dk, tiles, owned, dk_acc * scale, V.head_dim, V)
    store_gradient(dv, tiles, owned, dv_acc, V.value_dim, V)
