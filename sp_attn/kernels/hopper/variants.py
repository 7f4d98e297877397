"""What the kernels are compiled for. Tile shapes are fixed here, so that nothing is tuned at run time."""

import math
from functools import cache
from pathlib import Path
from typing import NamedTuple

import torch

from sp_attn.kernels.hopper.products import products_8_bit, products_16_bit
from sp_attn.kernels.rounding.formats import DEEPEST_LEVEL, TILE_KEYS, TOP_WEIGHT
from sp_attn.plan.rounding import Rounding
from sp_attn.support.cuda_driver import Compiled, compile_source

WARPGROUP = 128  # threads
SHARED_BYTES = 227 * 1024  # all that a block may have


class Variant(NamedTuple):
    source: str
    dtype: torch.dtype  # of the results
    head_dim: int
    value_dim: int
    value_width: int  # columns of a consumer's sums
    walked: int  # tokens in a walked tile
    stages: int  # walked tiles in shared memory
    consumers: int
    producer_registers: int  # of a thread; the consumers get the rest
    positive_gain: bool = True
    rounding: Rounding | None = None  # if q, k and v have 8 bits

    @property
    def owned(self) -> int:
        return 64 * self.consumers

    @property
    def threads(self) -> int:
        return WARPGROUP * (self.consumers + 1)


# By the widest `value_width` that they serve: (walked, consumers, producer's registers). Narrow heads spend
# most of their time in the softmax, which a third consumer hides. Wide ones leave less room for K/V tiles.
_FORWARD = {64: (128, 3, 32), 128: (128, 2, 56), 256: (80, 2, 40)}


def _in_lines(dim: int) -> int:
    return -(-dim // 64) * 64


def forward_variant(
    dtype: torch.dtype, head_dim: int, value_dim: int, scale: float, rounding: Rounding | None = None
) -> Variant:
    width = _in_lines(value_dim)
    walked, consumers, registers = _FORWARD[min(limit for limit in _FORWARD if width <= limit)]
    if rounding:
        walked, consumers, registers = TILE_KEYS, 2, 40
    return Variant(
        "forward.cu", dtype, head_dim, value_dim, width, walked, 2, consumers, registers, scale > 0, rounding
    )


def backward_variant(dtype: torch.dtype, head_dim: int, value_dim: int) -> Variant:
    width = _in_lines(max(head_dim, value_dim))
    walked, stages = (64, 3) if width == 128 else (128, 2)
    return Variant("backward.cu", dtype, head_dim, value_dim, width, walked, stages, consumers=2, producer_registers=24)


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
        "PRODUCER_REGISTERS": variant.producer_registers,
        "POSITIVE_GAIN": variant.positive_gain,
        "HOISTS_OPERANDS": variant.source == "forward.cu",
        "ELEMENT_BYTES": 1 if variant.rounding else 2,
        "IS_FP16": is_fp16,
        "IS_INT8": is_int8,
        "LOG2_TOP_WEIGHT": round(math.log2(TOP_WEIGHT)),
        "DEEPEST_LEVEL": round(DEEPEST_LEVEL),
        "SHARED_BYTES": SHARED_BYTES,
    }
    if variant.rounding:
        products = products_8_bit(variant.walked, variant.value_width, is_int8)
    else:
        products = products_16_bit((64, variant.walked, variant.value_width), "f16" if is_fp16 else "bf16")
    return compile_source(Path(__file__).with_name(variant.source), "sm_90a", constants, {"products.cuh": products})
