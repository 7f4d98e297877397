"""Video Sparse Attention on a whole grid of tokens in raster order, without autograd."""

import math

import torch
from torch import Tensor

from sp_attn.features.video_sparse.config import VideoSparse
from sp_attn.features.video_sparse.paths import sparse_attention
from sp_attn.kernels.sparse.tiling import Tiling
from sp_attn.kernels.tables import upload


def _raster_tiling(sparse: VideoSparse, device: torch.device) -> Tiling:
    """Tiles in raster order, each with the tokens of its clipped box packed at the front."""
    counts = [-(-length // edge) for length, edge in zip(sparse.known_grid, sparse.tile, strict=True)]
    padded = torch.full([count * edge for count, edge in zip(counts, sparse.tile, strict=True)], -1, device="cpu")
    padded[tuple(map(slice, sparse.known_grid))] = torch.arange(sparse.tokens, device="cpu").view(sparse.known_grid)
    boxes = padded.view([size for pair in zip(counts, sparse.tile, strict=True) for size in pair])
    boxes = boxes.permute(0, 2, 4, 1, 3, 5).reshape(-1, math.prod(sparse.tile))
    tokens = boxes.gather(1, (boxes < 0).argsort(dim=1, stable=True))
    return Tiling(upload(tokens, device), upload((tokens >= 0).sum(1), device))


class RasterKernel:
    """Built once and run many times. Tensors are [batch, tokens, heads, dim]; k and v may have fewer heads.

    `fine` and `lse` [batch, heads, tokens] are the fine branch's. The backward selects the forward's tiles again.
    """

    def __init__(self, sparse: VideoSparse, scale: float, device: torch.device, use_triton: bool) -> None:
        self._sparse = sparse
        self._tilings = (_raster_tiling(sparse, device),) * 2
        self._attention = sparse_attention(
            (sparse.tiles, sparse.tiles), math.prod(sparse.tile), sparse.kept_tiles, scale, device, use_triton
        )

    def _check_lengths(self, q: Tensor, k: Tensor) -> None:
        if not q.shape[1] == k.shape[1] == self._sparse.tokens:
            raise ValueError(
                f"the grid {self._sparse.grid} holds {self._sparse.tokens} tokens, but there are {q.shape[1]} queries "
                f"and {k.shape[1]} keys; give the grid in tokens, after patching"
            )

    def forward(self, q: Tensor, k: Tensor, v: Tensor, gate: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
        """(out, fine, lse)"""
        self._check_lengths(q, k)
        return self._attention.forward(self._tilings, q, k, v, gate)

    def backward(
        self, dout: Tensor, q: Tensor, k: Tensor, v: Tensor, gate: Tensor | None, fine: Tensor, lse: Tensor
    ) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
        """(dq, dk, dv, dgate)"""
        self._check_lengths(q, k)
        return self._attention.backward(self._tilings, dout, q, k, v, gate, fine, lse)
