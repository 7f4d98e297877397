"""`video_sparse_attn`: Video Sparse Attention on one device, for tensors that are already tiled."""

import math
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.utils.weak import WeakTensorKeyDictionary

from sp_attn.errors import UnsupportedError
from sp_attn.features.video_sparse.config import TILES
from sp_attn.features.video_sparse.paths import sparse_attention
from sp_attn.kernels.sparse.tiling import Tiling
from sp_attn.kernels.tables import PerStream, upload
from sp_attn.support.checks import integer, integers
from sp_attn.support.devices import is_capturing
from sp_attn.support.dtypes import autocast_device, follow_autocast

_CHECKED_SIZES = WeakTensorKeyDictionary()  # a tensor of sizes -> the slots per tile that it was checked against


def video_sparse_attn(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    variable_block_sizes: Tensor,
    q_variable_block_sizes: Tensor,
    topk: int,
    block_size: int | tuple[int, int, int] = (4, 4, 4),
    compress_attn_weight: Tensor | None = None,
) -> Tensor:
    """Video Sparse Attention, with the arguments of fastvideo-kernel's function of this name.

    Tensors are [batch, heads, slots, dim], tile after tile. The two size tensors, the keys' first, count the
    tokens at the front of each tile. The other slots may hold anything, and get zeros in every result.
    `block_size` is the tile's shape, where n means (n, n, n). A `topk` above the number of key tiles keeps
    them all. `compress_attn_weight` is the gate of the coarse branch, shaped like q; None means 1.
    """
    if torch.compiler.is_compiling():  # it reads the sizes on the host
        arguments = variable_block_sizes, q_variable_block_sizes, topk, block_size, compress_attn_weight
        return torch.compiler.disable(video_sparse_attn)(q, k, v, *arguments)
    if autocast := autocast_device(q):
        q, k, v, compress_attn_weight = follow_autocast(autocast, q, k, v, compress_attn_weight)
    slots = _slots(block_size)
    _check_tensors(q, k, v, compress_attn_weight)
    tilings = (
        _tiling("q_variable_block_sizes", q_variable_block_sizes, "q", q, slots),
        _tiling("variable_block_sizes", variable_block_sizes, "k", k, slots),
    )
    tiles = q.shape[2] // slots, k.shape[2] // slots
    attention = _attention(tiles, slots, min(integer("topk", topk, 1), tiles[1]), q.shape[3] ** -0.5, q.device)
    return _Function.apply(attention, tilings, q, k, v, compress_attn_weight)


@lru_cache(maxsize=64)
def _attention(tiles: tuple[int, int], slots: int, topk: int, scale: float, device: torch.device) -> PerStream:
    return PerStream(partial(sparse_attention, tiles, slots, topk, scale, device, device.type == "cuda"), device)


def _slots(block_size: Any) -> int:
    """The tensors are tiled already, so only the tile's volume matters."""
    edges = (block_size,) * 3 if isinstance(block_size, int) else integers("block_size", block_size)
    if len(edges) != 3 or min(edges) < 1 or math.prod(edges) not in map(math.prod, TILES):
        raise ValueError(
            f"block_size must be a tile of 64 or 256 tokens, such as {TILES[0]} or {TILES[1]}; got the tile {edges}"
        )
    return math.prod(edges)


def _check_tensors(q: Tensor, k: Tensor, v: Tensor, gate: Tensor | None) -> None:
    named = {"q": q, "k": k, "v": v} | ({} if gate is None else {"compress_attn_weight": gate})
    for name, x in named.items():
        if not isinstance(x, Tensor):
            raise TypeError(f"{name} must be a tensor; got {type(x).__name__}")
        if x.dim() != 4 or not x.numel():
            raise ValueError(f"{name} must be [batch, heads, slots, dim] and not empty; got {list(x.shape)}")
        if not x.is_floating_point() or (x.dtype, x.device) != (q.dtype, q.device):
            raise ValueError(
                f"the tensors must share one floating-point dtype and one device; {name} is {x.dtype} on {x.device}"
                + ("" if x is q else f", and q is {q.dtype} on {q.device}")
            )
    if k.shape != v.shape or (*k.shape[:2], k.shape[3]) != (*q.shape[:2], q.shape[3]):
        raise ValueError(
            "k and v must have one shape, with the batch, heads and dim of q; "
            f"got q {list(q.shape)}, k {list(k.shape)} and v {list(v.shape)}"
        )
    if gate is not None and gate.shape != q.shape:
        raise ValueError(f"compress_attn_weight must have the shape of q, {list(q.shape)}; got {list(gate.shape)}")


def _tiling(name: str, sizes: Tensor, owner: str, x: Tensor, slots: int) -> Tiling:
    length = x.shape[2]
    if length % slots:
        raise ValueError(f"{owner} has {length} slots, which is no multiple of block_size's {slots}; pad each tile")
    if not isinstance(sizes, Tensor):
        raise TypeError(f"{name} must be a tensor of integers; got {type(sizes).__name__}")
    if sizes.shape != (length // slots,):
        raise ValueError(
            f"{name} must hold one size for each of the {length // slots} tiles of {owner}; got shape "
            f"{list(sizes.shape)}. The keys' sizes come before the queries'"
        )
    if is_capturing(x) and (sizes.is_cpu or _CHECKED_SIZES.get(sizes) != slots):
        raise UnsupportedError(
            f"during CUDA graph capture, {name} must be a GPU tensor that an earlier call has used; warm up with it"
        )
    if sizes.is_cpu or _CHECKED_SIZES.get(sizes) != slots:  # reading waits for the device, so it is done once
        values = integers(name, sizes)
        if min(values) < 1 or max(values) > slots:
            raise ValueError(f"{name} must be from 1 to {slots}; got sizes from {min(values)} to {max(values)}")
        _CHECKED_SIZES[sizes] = slots
    # Always a copy, which the caller cannot change before the backward.
    sizes = upload(sizes.clone(), x.device) if sizes.is_cpu else sizes.to(x.device, torch.int32, copy=True)
    return Tiling(torch.arange(length, dtype=torch.int32, device=x.device).view(-1, slots), sizes)


def _swapped(*tensors: Tensor | None) -> list[Any]:
    """Between [batch, heads, slots, dim] and [batch, slots, heads, dim], with a dense last dimension."""
    return [x if x is None else (x if x.stride(3) == 1 else x.contiguous()).transpose(1, 2) for x in tensors]


class _Function(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, attention: PerStream, tilings: tuple[Tiling, Tiling], *inputs: Tensor | None) -> Tensor:
        out, fine, lse = attention.for_pass("forward").forward(tilings, *_swapped(*inputs))
        ctx.attention, ctx.tilings = attention, tilings
        ctx.save_for_backward(*inputs, fine, lse)
        return out.transpose(1, 2).detach()  # autograd forbids writing to a view that is made in here

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dout: Tensor) -> tuple[Tensor | None, ...]:
        *inputs, fine, lse = ctx.saved_tensors
        attention = ctx.attention.for_pass("backward")
        return None, None, *_swapped(*attention.backward(ctx.tilings, *_swapped(dout, *inputs), fine, lse))
