"""Where a program's results go.

With `BandTiles` they go to the same rows of a `Strided` tensor. With `TileLists` they go back from slots to
tokens, and take up the coarse branch of Video Sparse Attention on the way.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from sp_attn.kernels.attention.operands import Strided, load_tile, store_tile, token_addresses


class GatedOutput(NamedTuple):
    """out = fine + coarse * gate"""

    out: Strided
    fine: Strided
    coarse: Strided  # one row per video tile
    gate: Strided | None
    length: int  # in tokens


class PooledGradient(NamedTuple):
    gradient: Strided
    dmeans: Strided  # the gradient of each video tile's mean, divided by its slots


@triton.jit
def slot_tokens(tiling: tl.tuple, start: tl.tensor, COUNT: tl.constexpr, SLOTS: tl.constexpr) -> tuple:
    """The tokens of `COUNT` slots of one video tile, and which of them are live."""
    offsets = tl.arange(0, COUNT)
    return tl.load(tiling.tokens + start + offsets), start % SLOTS + offsets < tl.load(tiling.sizes + start // SLOTS)


@triton.jit
def store_tokens(
    x: tl.tuple, batch: tl.tensor, head: tl.tensor, tokens: tl.tensor, live: tl.tensor, values: tl.tensor
) -> None:
    """Padded slots that have a token get zeros."""
    addresses = token_addresses(x, batch, head, tokens[:, None], values.shape[1])
    tl.store(addresses, tl.where(live[:, None], values, 0.0).to(x.base.dtype.element_ty), tokens[:, None] >= 0)


@triton.jit
def load_tokens(
    x: tl.tuple, batch: tl.tensor, head: tl.tensor, tokens: tl.tensor, live: tl.tensor, DIM: tl.constexpr
) -> tl.tensor:
    return tl.load(token_addresses(x, batch, head, tokens[:, None], DIM), live[:, None], other=0.0)


@triton.jit
def store_output(
    out: tl.tuple,
    lse: tl.tensor,
    tiles: tl.tuple,
    at: tl.tuple,
    heads: tl.tensor,
    values: tl.tensor,
    row_lse: tl.tensor,
    V: tl.constexpr,
) -> None:
    batch, head, start, rows = at
    lse_row = (batch * heads + head).to(tl.int64)
    if V.slots:
        tokens, live = slot_tokens(tiles, start, V.owned, V.slots)
        coarse = tl.load(token_addresses(out.coarse, batch, head, start // V.slots, V.value_dim)).to(tl.float32)
        if out.gate is not None:
            coarse = coarse * load_tokens(out.gate, batch, head, tokens, live, V.value_dim).to(tl.float32)
        store_tokens(out.fine, batch, head, tokens, live, values)
        store_tokens(out.out, batch, head, tokens, live, values + coarse)
        tl.store(lse + lse_row * out.length + tokens, tl.where(live, row_lse, 0.0), tokens >= 0)
    else:
        store_tile(out, at, values, V.owned, V.value_dim)
        tokens = start + tl.arange(0, V.owned)
        tl.store(lse + lse_row * rows + tokens, row_lse, tokens < rows)


@triton.jit
def load_output(out: tl.tuple, tiles: tl.tuple, at: tl.tuple, V: tl.constexpr) -> tuple:
    """The owned rows of the `Strided` attention output, and the tokens at which they and their LSE were stored."""
    batch, head, start, _ = at
    if V.slots:
        tokens, live = slot_tokens(tiles, start, V.owned, V.slots)
        values = load_tokens(out, batch, head, tokens, live, V.value_dim)
    else:
        values = load_tile(out, at, None, V.owned, V.value_dim)
        tokens = start + tl.arange(0, V.owned)
    return values, tokens


@triton.jit
def store_gradient(
    x: tl.tuple, tiles: tl.tuple, at: tl.tuple, values: tl.tensor, DIM: tl.constexpr, V: tl.constexpr
) -> None:
    if V.slots:
        batch, head, start, _ = at
        tokens, live = slot_tokens(tiles, start, V.owned, V.slots)
        dmean = tl.load(token_addresses(x.dmeans, batch, head, start // V.slots, DIM)).to(tl.float32)
        share = dmean * V.slots / tl.load(tiles.sizes + start // V.slots)
        store_tokens(x.gradient, batch, head, tokens, live, values + share)
    else:
        store_tile(x, at, values, V.owned, DIM)
