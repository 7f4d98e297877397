"""The choice between the Triton kernels and plain PyTorch."""

from typing import TYPE_CHECKING

import torch

from sp_attn.errors import UnsupportedError
from sp_attn.features.video_sparse.plain import PlainSparseAttention
from sp_attn.kernels.fastest import has_triton

if TYPE_CHECKING:
    from sp_attn.kernels.sparse.launch import TritonSparseAttention


def sparse_attention(
    tiles: tuple[int, int], slots: int, topk: int, scale: float, device: torch.device, use_triton: bool
) -> "PlainSparseAttention | TritonSparseAttention":
    if not use_triton:
        return PlainSparseAttention(topk, scale)
    if not has_triton():
        raise UnsupportedError("Video Sparse Attention on a GPU needs Triton; pip install 'triton>=3.6'")
    from sp_attn.kernels.sparse.launch import TritonSparseAttention

    return TritonSparseAttention(tiles, slots, topk, scale, device)
