"""The fastest packing, merging and rounding for a device. Triton is imported only when a kernel is first needed."""

from collections.abc import Sequence
from functools import cache
from importlib.util import find_spec
from types import ModuleType

import torch

from sp_attn.kernels.merge import Merger, merge_plain
from sp_attn.kernels.pack import Box, Packer, PlainPacker
from sp_attn.kernels.rounding import plain


@cache
def has_triton() -> bool:
    """Without it, packs and merges on a GPU take their plain versions, which give the same results."""
    return find_spec("triton") is not None


def make_packer(boxes: Sequence[Box], dims: Sequence[int], batch: int, device: torch.device) -> Packer:
    if boxes and batch and device.type == "cuda" and has_triton():
        from sp_attn.kernels.pack_triton import TritonPacker

        return TritonPacker(boxes, dims, batch, device)
    return PlainPacker(boxes, dims, batch)


def rounding_kernels(device: torch.device, batch: int) -> ModuleType:
    """`rounding.plain`, or the module with the same classes in Triton."""
    if batch and device.type == "cuda" and has_triton():
        from sp_attn.kernels.rounding import fused

        return fused
    return plain


def make_merger(device: torch.device, lse_dtype: torch.dtype) -> Merger:
    """It may be used for one shape and number of parts only."""
    if device.type == "cuda" and lse_dtype == torch.float32 and has_triton():
        from sp_attn.kernels.merge_triton import TritonMerger

        return TritonMerger()
    return merge_plain
