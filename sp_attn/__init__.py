"""Sequence-parallel attention for PyTorch."""

import sys

from sp_attn.attention import SPAttention
from sp_attn.call.by_head import map_heads
from sp_attn.errors import RankMismatchError, UnsupportedError
from sp_attn.features.quantization import Quantization
from sp_attn.features.skip_softmax import SkipCalibration, SkipSoftmax
from sp_attn.features.video_sparse import VideoSparse, video_sparse_attn
from sp_attn.kv_cache import ShardedKVCache
from sp_attn.layout import Layout
from sp_attn.links import Link, Links
from sp_attn.mask import Mask

__all__ = [
    "Layout",
    "Link",
    "Links",
    "Mask",
    "Quantization",
    "RankMismatchError",
    "SPAttention",
    "ShardedKVCache",
    "SkipCalibration",
    "SkipSoftmax",
    "UnsupportedError",
    "VideoSparse",
    "map_heads",
    "video_sparse_attn",
]

# A pickle names its classes' modules. These are the names in objects that the first release saved.
_MOVED_MODULES = {
    "admission": "call.admission",
    "options": "call.options",
    "placement": "plan.geometry.placement",
    "skip_softmax": "features.skip_softmax",
    "skip_softmax.calibration": "features.skip_softmax.calibration",
    "skip_softmax.controls": "features.skip_softmax.controls",
    "video_sparse": "features.video_sparse",
    "video_sparse.config": "features.video_sparse.config",
}
sys.modules.update({f"sp_attn.{old}": sys.modules[f"sp_attn.{new}"] for old, new in _MOVED_MODULES.items()})
