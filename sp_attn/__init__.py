"""Sequence-parallel attention for PyTorch."""

from sp_attn.attention import SPAttention
from sp_attn.errors import RankMismatchError, UnsupportedError
from sp_attn.layout import Layout
from sp_attn.links import Link, Links
from sp_attn.skip_softmax import SkipCalibration, SkipSoftmax

__all__ = [
    "Layout",
    "Link",
    "Links",
    "RankMismatchError",
    "SPAttention",
    "SkipCalibration",
    "SkipSoftmax",
    "UnsupportedError",
]
