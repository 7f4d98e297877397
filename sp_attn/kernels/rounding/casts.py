"""Converting to and from 8 bits in Triton.

Triton's interpreter gets FP8's carries, smallest numbers and NaN wrong. There, FP8 values are held as bytes, and
their bits are worked out here.
"""

import torch
import triton
import triton.language as tl

from sp_attn.kernels.rounding.formats import DTYPES

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
_ROUNDER = tl.constexpr(1.5 * 2**23)  # an fp32 of this size has no fraction


def dtype_for(format: str) -> torch.dtype:
    """Of a tensor that `dot` is to read."""
    return torch.uint8 if format == "fp8" and INTERPRETED.value else DTYPES[format]


@triton.jit
def _nearest_integer(x: tl.tensor) -> tl.tensor:
    return ((x + _ROUNDER) - _ROUNDER).to(tl.int32)


@triton.jit
def to_bytes(x: tl.tensor, IS_INT8: tl.constexpr) -> tl.tensor:
    """In INT8 or else FP8. `x` is fp32, and NaN or within the format's range."""
    if IS_INT8:
        result = (x + _ROUNDER).to(tl.int32, bitcast=True).to(tl.uint8)  # the sum's last byte is the integer
    elif INTERPRETED:
        size = tl.abs(x)
        bits = size.to(tl.int32, bitcast=True)
        normal = ((bits + 0x7FFFF + ((bits >> 20) & 1)) >> 20) - (120 << 3)  # ties go to even
        code = tl.where(size < 1 / 64, _nearest_integer(tl.minimum(size, 1.0) * 512), normal)
        result = tl.where(x != x, 0x7F, code + tl.where(x < 0, 0x80, 0)).to(tl.uint8)
    else:
        result = x.to(tl.float8e4nv).to(tl.uint8, bitcast=True)
    return result


@triton.jit
def from_bytes(x: tl.tensor, IS_INT8: tl.constexpr) -> tl.tensor:
    if IS_INT8:
        result = x.to(tl.int8, bitcast=True).to(tl.float32)
    elif INTERPRETED:
        code = x.to(tl.int32) & 0x7F
        size = tl.where(code < 8, code.to(tl.float32) / 512, ((code + (120 << 3)) << 20).to(tl.float32, bitcast=True))
        result = tl.where(code == 0x7F, float("nan"), tl.where(x >= 0x80, -size, size))
    else:
        result = x.to(tl.float8e4nv, bitcast=True).to(tl.float32)
    return result


@triton.jit
def to_fp8(x: tl.tensor) -> tl.tensor:
    """For `dot`."""
    return to_bytes(x, False) if INTERPRETED else x.to(tl.float8e4nv)


@triton.jit
def dot(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """Of two INT8 or two FP8 tiles, in fp32."""
    if a.dtype == tl.int8:
        product = tl.dot(a, b, out_dtype=tl.int32).to(tl.float32)
    elif INTERPRETED:
        product = tl.dot(from_bytes(a, False), from_bytes(b, False), input_precision="ieee")
    else:
        product = tl.dot(a, b)
    return product


@triton.jit
def clamped(x: tl.tensor, LIMIT: tl.constexpr) -> tl.tensor:
    """NaN stays NaN."""
    return tl.clamp(x, -LIMIT, LIMIT, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def store_in_range(addresses: tl.tensor, x: tl.tensor, live: tl.tensor) -> None:
    """Rounding can lift fp16's largest values past its range."""
    if addresses.dtype.element_ty == tl.float16:
        x = clamped(x, 65504.0)
    tl.store(addresses, x.to(addresses.dtype.element_ty), live)
