"""Video Sparse Attention: each tile of queries attends to its best tiles of keys, and to all tiles' means."""

from sp_attn.features.video_sparse.config import VideoSparse
from sp_attn.features.video_sparse.function import video_sparse_attn

__all__ = ["VideoSparse", "video_sparse_attn"]
