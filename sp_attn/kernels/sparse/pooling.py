"""One pass over a tensor that copies it into tiles and sums each tile.

The copy has zeros in its padded slots, so that the attention kernels can read it in bulk.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from sp_attn.kernels.attention.operands import strided, token_addresses
from sp_attn.kernels.attention.results import load_tokens, slot_tokens, store_tokens
from sp_attn.kernels.sparse.tiling import Tiling

_ROWS = tl.constexpr(64)  # per step; divides every tile


@triton.jit(do_not_specialize=["heads", "tiles"])
def _pool_kernel(
    x: tl.tuple,
    tiled: tl.tuple,
    pooled: tl.tuple,
    gating: tl.tuple,  # None, or (gate, coarse, dgate) when `x` is dout
    tiling: tl.tuple,
    heads: tl.int32,
    tiles: tl.int32,
    SLOTS: tl.constexpr,
    DIM: tl.constexpr,
    MEAN: tl.constexpr,
) -> None:
    program = tl.program_id(0)
    batch, tile, head = program // heads // tiles, program // heads % tiles, program % heads
    total = tl.full([1, DIM], 0.0, tl.float32)
    for offset in range(0, SLOTS, _ROWS):
        start = tile * SLOTS + offset
        tokens, live = slot_tokens(tiling, start, _ROWS, SLOTS)
        rows = load_tokens(x, batch, head, tokens, live, DIM)
        tl.store(token_addresses(tiled, batch, head, start + tl.arange(0, _ROWS)[:, None], DIM), rows)
        terms = rows.to(tl.float32)
        if gating is not None:
            gate, coarse, dgate = gating
            coarse_row = tl.load(token_addresses(coarse, batch, head, tile, DIM)).to(tl.float32)
            store_tokens(dgate, batch, head, tokens, live, terms * coarse_row)
            terms *= load_tokens(gate, batch, head, tokens, live, DIM).to(tl.float32)
        total += tl.sum(terms, 0, keep_dims=True)
    if MEAN:
        size = tl.load(tiling.sizes + tile)
        # The host checks a tensor of sizes once, and cannot see one that is spoilt in place later.
        total = tl.div_rn(total, tl.where((size > 0) & (size <= SLOTS), size.to(tl.float32), float("nan")))
    else:
        total /= SLOTS  # the sum itself could overflow fp16
    tl.store(token_addresses(pooled, batch, head, tile, DIM), total.to(pooled.base.dtype.element_ty))


def _aligned(x: Tensor) -> Tensor:
    """Triton orders a sum by its operand's alignment, and a selection must not depend on that."""
    batch_stride, token_stride, head_stride, _ = x.stride()
    if (x.data_ptr() | batch_stride | token_stride | head_stride) % 16:
        return x.clone(memory_format=torch.contiguous_format)
    return x


def _pool(x: Tensor, tiling: Tiling, gating: tuple | None, mean: bool) -> tuple[Tensor, Tensor]:
    (batch, _, heads, dim), (tiles, slots) = x.shape, tiling.tokens.shape
    tiled = x.new_empty(batch, heads, tiles * slots, dim).transpose(1, 2)
    pooled = x.new_empty(batch, tiles, heads, dim)
    _pool_kernel[(batch * tiles * heads,)](
        strided(_aligned(x)), strided(tiled), strided(pooled), gating, tiling, heads, tiles, slots, dim, mean
    )
    return tiled, pooled


def tile_and_pool(x: Tensor, tiling: Tiling) -> tuple[Tensor, Tensor]:
    """`x` as [batch, slots, heads, dim], and its means [batch, tiles, heads, dim]."""
    return _pool(x, tiling, None, True)


def split_dout(
    dout: Tensor, tiling: Tiling, gate: Tensor | None, coarse: Tensor
) -> tuple[Tensor, Tensor, Tensor | None]:
    """The gradients of the fine branch's output in tiles, of the coarse branch's over the slots, and of the gate."""
    if gate is None:
        return *_pool(dout, tiling, None, False), None
    dgate = gate.new_empty(gate.shape)
    return *_pool(dout, tiling, (strided(gate), strided(coarse), strided(dgate)), False), dgate
