"""Reading and writing tiles of [batch, tokens, heads, dim] tensors, with 64-bit offsets."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor


class Strided(NamedTuple):
    base: Tensor
    batch_stride: int
    token_stride: int
    head_stride: int


@triton.constexpr_function
def padded(dim: int) -> int:
    """The width of a tile that holds `dim` columns."""
    return max(16, 1 << (dim - 1).bit_length())


def strided(x: Tensor) -> Strided:
    return Strided(x, *x.stride()[:3])


def described(x: Tensor, tile: int) -> TensorDescriptor | Strided:
    """`x` for the GPU's bulk copy engine, or by its strides where that cannot address it."""
    batch_stride, token_stride, head_stride, _ = x.stride()
    strides = [batch_stride, head_stride, token_stride, 1]
    misaligned = (x.data_ptr() | (batch_stride | token_stride | head_stride) * x.itemsize) % 16
    if misaligned or 0 in strides:
        return Strided(x, batch_stride, token_stride, head_stride)
    batch, tokens, heads, dim = x.shape
    return TensorDescriptor(x, [batch, heads, tokens, dim], strides, [1, 1, tile, padded.fn(dim)])


@triton.jit
def _addresses(x: tl.tuple, at: tl.tuple, TILE: tl.constexpr, DIM: tl.constexpr) -> tuple:
    batch, head, start, length = at
    tokens = start + tl.arange(0, TILE)
    columns = tl.arange(0, padded(DIM))[None, :]
    base = x.base + batch.to(tl.int64) * x.batch_stride + head.to(tl.int64) * x.head_stride
    inside = (tokens < length)[:, None]
    if padded(DIM) != DIM:
        inside &= columns < DIM
    return base + tokens.to(tl.int64)[:, None] * x.token_stride + columns, inside


@triton.jit
def load_tile(x: tl.tuple, at: tl.tuple, keep: tl.tensor, TILE: tl.constexpr, DIM: tl.constexpr) -> tl.tensor:
    """The tile `at` (batch, head, start, length), with zeros outside the tensor.

    `keep` is None, or for a `Strided` tensor says which tokens to read; the others are zeros too.
    """
    if isinstance(x, tl.tensor_descriptor):
        tl.static_assert(keep is None)
        tile = x.load([at[0], at[1], at[2], 0]).reshape(TILE, padded(DIM))
    else:
        addresses, inside = _addresses(x, at, TILE, DIM)
        if keep is not None:
            inside &= keep[:, None]
        tile = tl.load(addresses, inside, other=0.0)
    return tile


@triton.jit
def load_owned(x: tl.tuple, at: tl.tuple, DIM: tl.constexpr, NTH: tl.constexpr, V: tl.constexpr) -> tl.tensor:
    """The program's `NTH` own tile, kept in registers if the launch has room for that many."""
    tile = load_tile(x, at, None, V.owned, DIM)
    if V.resident > NTH:
        tile = (tile + 0.0).to(tile.dtype)  # Triton leaves an operand in shared memory unless it is computed
    return tile


@triton.jit
def store_tile(x: tl.tuple, at: tl.tuple, tile: tl.tensor, TILE: tl.constexpr, DIM: tl.constexpr) -> None:
    addresses, inside = _addresses(x, at, TILE, DIM)
    tl.store(addresses, tile.to(x.base.dtype.element_ty), inside)


@triton.jit
def token_addresses(x: tl.tuple, batch: tl.tensor, head: tl.tensor, tokens: tl.tensor, DIM: tl.constexpr) -> tl.tensor:
    """The addresses [tokens, DIM] of any tokens of a `Strided` tensor. `tokens` is a column, or a single one."""
    base = x.base + batch.to(tl.int64) * x.batch_stride + head.to(tl.int64) * x.head_stride
    return base + tokens.to(tl.int64) * x.token_stride + tl.arange(0, DIM)[None, :]


@triton.jit
def load_key_mask(mask_row: tl.tensor, start: tl.tensor, keys: tl.tensor, TILE: tl.constexpr) -> tl.tensor:
    positions = start + tl.arange(0, TILE)
    return tl.load(mask_row + positions, positions < keys, other=0) != 0
