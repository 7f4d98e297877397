"""The host side: both branches of Video Sparse Attention, forward and backward."""

from functools import cache

import torch
from torch import Tensor

from sp_attn.errors import UnsupportedError
from sp_attn.kernels.attention.bands import Bands
from sp_attn.kernels.attention.launch import AttentionKernels, TiledAttention
from sp_attn.kernels.attention.operands import strided
from sp_attn.kernels.attention.results import GatedOutput, PooledGradient
from sp_attn.kernels.sparse import DTYPES, HEAD_DIMS
from sp_attn.kernels.sparse.pooling import split_dout, tile_and_pool
from sp_attn.kernels.sparse.selection import lists_of_keys, lists_of_queries, select_tiles
from sp_attn.kernels.sparse.tiling import Tiling
from sp_attn.plan.geometry.blocks import Block


class TritonSparseAttention:
    """For so many (query, key) `tiles` of `slots` each. Tensors are [batch, tokens, heads, dim]."""

    def __init__(self, tiles: tuple[int, int], slots: int, topk: int, scale: float, device: torch.device) -> None:
        self._topk, self._scale = topk, float(scale)
        bands = Bands((Block(0, tiles[0], 0, tiles[1]),), device)
        tables = cache(bands.query_tiles), cache(bands.key_tiles)
        self._by_dim = {  # the 16-bit dtypes share their launches
            dim: (
                TiledAttention(*tables, device, DTYPES[0], (dim, dim), scale, 0.0),
                AttentionKernels(device, DTYPES[0], (dim, dim), scale, slots=slots),
            )
            for dim in HEAD_DIMS
        }

    def _branches(self, q: Tensor) -> tuple[TiledAttention, AttentionKernels]:
        """The coarse branch and the fine one."""
        if q.dtype not in DTYPES or q.shape[3] not in HEAD_DIMS:
            raise UnsupportedError(
                f"the GPU kernels of Video Sparse Attention take bfloat16 or float16, and a head dim of 64 or 128; "
                f"got {q.dtype} and {q.shape[3]}. The CPU takes any"
            )
        return self._by_dim[q.shape[3]]

    def _prepare(self, tilings: tuple[Tiling, Tiling], q: Tensor, k: Tensor, v: Tensor) -> tuple:
        """q, k and v in tiles, their means, and the tiles kept."""
        queries, keys = tilings
        tiled, means = zip(tile_and_pool(q, queries), tile_and_pool(k, keys), tile_and_pool(v, keys), strict=True)
        return tiled, means, select_tiles(means[0], means[1], self._topk, self._scale)

    def forward(
        self, tilings: tuple[Tiling, Tiling], q: Tensor, k: Tensor, v: Tensor, gate: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The output, and the fine branch's output and LSE."""
        coarse_branch, fine_branch = self._branches(q)
        batch, length, heads, _ = q.shape
        with torch.cuda.device(q.get_device()):
            tiled, (q_means, k_means, v_means), kept = self._prepare(tilings, q, k, v)
            coarse, _ = coarse_branch.forward(q_means, k_means, v_means, None)
            lists = lists_of_keys(kept, self._topk, *tilings, fine_branch.launches.forward.walked)
            out, fine = q.new_empty(q.shape), q.new_empty(q.shape)
            lse = q.new_empty(batch, heads, length, dtype=torch.float32)
            gating = strided(coarse), None if gate is None else strided(gate)
            fine_branch.forward(tiled, GatedOutput(strided(out), strided(fine), *gating, length), lse, lists)
        return out, fine, lse

    def backward(
        self,
        tilings: tuple[Tiling, Tiling],
        dout: Tensor,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        gate: Tensor | None,
        fine: Tensor,
        lse: Tensor,
    ) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
        coarse_branch, fine_branch = self._branches(q)
        with torch.cuda.device(q.get_device()):
            tiled, (q_means, k_means, v_means), kept = self._prepare(tilings, q, k, v)
            coarse, coarse_lse = coarse_branch.forward(q_means, k_means, v_means, None)
            dfine, dcoarse, dgate = split_dout(dout, tilings[0], gate, coarse)
            dmeans = coarse_branch.backward(dcoarse, q_means, k_means, v_means, coarse, coarse_lse, None)
            dq, dk, dv = q.new_empty(q.shape), k.new_empty(k.shape), v.new_empty(v.shape)
            fine_branch.backward(
                dfine,
                tiled,
                fine,
                lse,
                [PooledGradient(strided(x), strided(dmean)) for x, dmean in zip((dq, dk, dv), dmeans, strict=True)],
                lists_of_keys(kept, self._topk, *tilings, fine_branch.launches.dq.walked),
                lists_of_queries(kept, k.shape[2], *tilings, fine_branch.launches.dkdv.walked),
            )
        return dq, dk, dv, dgate
