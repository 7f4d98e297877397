"""What the kernels are compiled for. Tile shapes are fixed here, so that nothing is tuned at run time."""

import math
from functools import cache
from pathlib import Path
from typing import NamedTuple

import torch

from sp_attn.kernels.hopper.products import products_8_bit, products_16_bit
from sp_attn.kernels.rounding.formats import TILE_KEYS, TOP_WEIGHT
from sp_attn.plan.rounding import Rounding
from sp_attn.support.cuda_driver import Compiled, compile_source

WARPGROUP = 128  # threads
SHARED_BYTES = 227 * 1024  # all that a block may have
TUNE: dict = {}


class Variant(NamedTuple):
    source: str
    dtype: torch.dtype  # of the results
    head_dim: int
    value_dim: int
    value_width: int  # columns of a consumer's sums
    walked: int  # tokens in a walked tile
    stages: int  # walked tiles in shared memory
    consumers: int = 2
    resident: bool = False  # the owned tile of q, or in the backward of v, is kept in registers
    positive_gain: bool = True
    rounding: Rounding | None = None  # if q, k and v have 8 bits
    extra: tuple = ()

    @property
    def owned(self) -> int:
        return 64 * self.consumers

    @property
    def threads(self) -> int:
        return WARPGROUP * (self.consumers + 1)


def _in_lines(dim: int) -> int:
    return -(-dim // 64) * 64


def forward_variant(
    dtype: torch.dtype, head_dim: int, value_dim: int, scale: float, rounding: Rounding | None
) -> Variant:
    width = _in_lines(value_dim)
    walked, stages = (128, 2) if _in_lines(head_dim) + width <= 320 else (80, 2)
    if rounding:
        walked, stages = TILE_KEYS, 4
    v = Variant(
        "forward.cu", dtype, head_dim, value_dim, width, walked, stages, positive_gain=scale > 0, rounding=rounding
    )
    return v._replace(**TUNE.get("f", {}))


def backward_variant(dtype: torch.dtype, head_dim: int, value_dim: int) -> Variant:
    width = _in_lines(max(head_dim, value_dim))
    return Variant("backward.cu", dtype, head_dim, value_dim, width, 8192 // width, 3 if width == 128 else 2)._replace(
        **TUNE.get("b", {})
    )


@cache
def compiled(variant: Variant) -> Compiled:
    is_fp16, is_int8 = variant.dtype == torch.float16, bool(variant.rounding and variant.rounding.kernel == "int8")
    constants = {
        "HEAD_DIM": variant.head_dim,
        "VALUE_DIM": variant.value_dim,
        "VALUE_WIDTH": variant.value_width,
        "WALKED": variant.walked,
        "STAGES": variant.stages,
        "CONSUMERS": variant.consumers,
        "RESIDENT": variant.resident,
        "POSITIVE_GAIN": variant.positive_gain,
        "ELEMENT_BYTES": 1 if variant.rounding else 2,
        "IS_FP16": is_fp16,
        "IS_INT8": is_int8,
        "LOG2_TOP_WEIGHT": round(math.log2(TOP_WEIGHT)),
        "SHARED_BYTES": SHARED_BYTES,
        "PRODUCER_REGISTERS": 24
        if variant.source == "backward.cu"
        else 32
        if variant.consumers == 3
        else 40
        if variant.value_width > 128 or variant.walked > 128
        else 56,
        "FENCE": 1,
        "DESC": 0, "SPLIT": 0, "HELD": 0,
        "EARLY_V": 0,
        "PASS_EARLY": 0,
        "SEQUENTIAL": 0,
        "DESCEND": 0,
        "OVERLAP": 0,
        "PARTS": 1,
        "EARLY_DV": 0,
        "TURN_AT": 0,
        "TAKE_TURNS": variant.source == "forward.cu",
        "HEADS_TOGETHER": 4,
        "LATE_DECAY": 0,
        "SKIP_DECAY": 0,
        "BULK_ADD": 1,
        "LATE_SHARE": 1,
        **dict(variant.extra),
    }
    if variant.rounding:
        products = products_8_bit(variant.walked, variant.value_width, is_int8)
    else:
        products = products_16_bit((64, variant.walked, variant.value_width), "f16" if is_fp16 else "bf16")
    return compile_source(Path(__file__).with_name(variant.source), "sm_90a", constants, {"products.cuh": products})
