"""Sequence-parallel attention for PyTorch."""

from sp_attn.attention import SPAttention
from sp_attn.errors import RankMismatchError, UnsupportedError
from sp_attn.features.skip_softmax import SkipCalibration, SkipSoftmax
from sp_attn.features.video_sparse import VideoSparse, video_sparse_attn
from sp_attn.kv_cache import ShardedKVCache
from sp_attn.layout import Layout
from sp_attn.links import Link, Links

__all__ = [
    "Layout",
    "Link",
    "Links",
    "RankMismatchError",
    "SPAttention",
    "ShardedKVCache",
    "SkipCalibration",
    "SkipSoftmax",
    "UnsupportedError",
    "VideoSparse",
    "video_sparse_attn",
]
