"""The kernels' arguments. Each class mirrors a C++ struct, in the file that its docstring names."""

from ctypes import Structure, c_char, c_float, c_int, c_int64, c_void_p
from typing import Any

from torch import Tensor

from sp_attn.kernels.attention import bands
from sp_attn.support.cuda_driver import TensorMap, tensor_map

_LINE = 128  # bytes


def _fields(kind: Any, names: str) -> list[tuple[str, Any]]:
    return [(name, kind) for name in names.split()]


class Sizes(Structure):
    """walk.cuh"""

    _fields_ = _fields(c_int, "batch rows keys heads kv_heads")


class Strided(Structure):
    """walk.cuh"""

    _fields_ = [("base", c_void_p), *_fields(c_int64, "batch_stride token_stride head_stride")]


class BandTiles(Structure):
    """walk.cuh"""

    _fields_ = _fields(c_void_p, "runs first stop")


class Output(Structure):
    """fragments.cuh"""

    _fields_ = [("base", c_void_p), *_fields(c_int, "tokens heads dim")]


class Sums(Structure):
    """sums.cuh"""

    _fields_ = [("base", c_void_p), *_fields(c_int, "pieces heads")]


class Gradients(Structure):
    """backward.cu"""

    _fields_ = _fields(Sums, "dq dk_sums dv_sums") + _fields(Output, "dk dv")


# C++ pads a struct that holds tensor maps to a multiple of 64 bytes, and a launch copies that many.
_PADDING = [("padding", c_char * 64)]


class ForwardInputs(Structure):
    """`Inputs` of fold_16_bit.cuh"""

    _fields_ = [*_fields(TensorMap, "q k v"), ("gain", c_float), *_PADDING]


class RoundedInputs(Structure):
    """`Inputs` of fold_8_bit.cuh"""

    _fields_ = [
        *_fields(TensorMap, "k v"),
        ("key_scales", c_void_p),
        *_fields(Strided, "q row_scales"),
        *_fields(c_int, "rows padded_keys kv_heads"),
        ("gain", c_float),
        *_PADDING,
    ]


class BackwardInputs(Structure):
    """`Inputs` of backward.cu"""

    _fields_ = [
        *_fields(TensorMap, "q k v dout"),
        ("statistics", c_void_p),
        *_fields(c_float, "gain scale"),
        *_fields(c_int, "members parts"),
        *_PADDING,
    ]


def strided(x: Tensor) -> Strided:
    return Strided(x.data_ptr(), *x.stride()[:3])


def output(x: Tensor) -> Output:
    return Output(x.data_ptr(), *x.shape[1:])


def band_tiles(tiles: bands.BandTiles) -> BandTiles:
    return BandTiles(*(table.data_ptr() for table in tiles))


def mapped(x: Tensor, tile: int) -> Any:
    """The `TensorMap` for copying a line of `tile` tokens at a time."""
    batch, tokens, heads, dim = x.shape
    size = x.itemsize
    batch_stride, token_stride, head_stride, _ = x.stride()
    # PyTorch leaves any stride on a dimension of size 1, and the copy engine refuses one that is not aligned.
    strides = token_stride * size * (tokens > 1), head_stride * size * (heads > 1), batch_stride * size * (batch > 1)
    return tensor_map(x.data_ptr(), size, (dim, tokens, heads, batch), strides, (_LINE // size, tile, 1, 1))
