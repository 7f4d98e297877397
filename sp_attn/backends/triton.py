"""Our own Triton flash attention, which takes any blocks and every mask."""

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from sp_attn.backends.base import (
    EIGHT_BIT_FEATURES,
    HALF_DTYPES,
    Backend,
    Capabilities,
    Feature,
    Gap,
    Kernel,
    KernelParams,
    require_version,
)
from sp_attn.kernels import sparse
from sp_attn.kernels.attention.bands import Bands
from sp_attn.plan.geometry.blocks import Block, BlockRules

_HEAD_DIMS = range(1, 257)


class _HeadDimPairs:
    """Every (query, value) pair of `_HEAD_DIMS`, without listing them."""

    def __contains__(self, pair: object) -> bool:
        return isinstance(pair, tuple) and all(dim in _HEAD_DIMS for dim in pair)

    def __iter__(self) -> Iterator[tuple[int, int]]:
        return ((query, value) for query in _HEAD_DIMS for value in _HEAD_DIMS)

    def __len__(self) -> int:
        return len(_HEAD_DIMS) ** 2


class TritonKernel(Kernel):
    def __init__(self, blocks: tuple[Block, ...], params: KernelParams) -> None:
        from sp_attn.kernels.attention.launch import TiledAttention

        super().__init__(blocks, params)
        self._bands = bands = Bands(blocks, params.device)
        self._attention = TiledAttention(
            bands.query_tiles,
            bands.key_tiles,
            params.device,
            params.dtype,
            (params.head_dim, params.value_dim),
            params.scale,
            params.softcap,
        )

    def forward(self, q: Tensor, k: Tensor, v: Tensor, key_mask: Tensor | None) -> tuple[Tensor, Tensor]:
        self._bands.check_lengths(q, k)
        return self._attention.forward(q, k, v, key_mask, self.pairs)

    def backward(
        self, dout: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, key_mask: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        self._bands.check_lengths(q, k)
        return self._attention.backward(dout, q, k, v, out, lse, key_mask, self.pairs)


class RoundedTritonKernel(Kernel):
    def __init__(self, blocks: tuple[Block, ...], params: KernelParams) -> None:
        from sp_attn.kernels.attention.launch_rounded import RoundedAttention

        super().__init__(blocks, params)
        assert params.rounding is not None
        tiles = Bands(blocks, params.device).query_tiles
        self._attention = RoundedAttention(
            tiles, params.device, params.dtype, params.rounding, params.scale, params.softcap
        )

    def forward(self, q: Tensor, k: Tensor, v: Tensor, key_mask: Tensor | None) -> tuple[Tensor, Tensor]:
        return self._attention.forward(q, k, v, key_mask, self.head_scales, self.pairs)


def _kernel(blocks: tuple[Block, ...], params: KernelParams) -> Kernel:
    return (RoundedTritonKernel if params.is_rounded else TritonKernel)(blocks, params)


def _probe_compiler(declared: Capabilities) -> Capabilities:
    import triton

    require_version("Triton", triton.__version__, "3.6")
    return declared


def _probe_interpreter(declared: Capabilities) -> Capabilities:
    import triton

    if not triton.knobs.runtime.interpret:
        raise ImportError("Triton runs on the CPU only in its interpreter; set TRITON_INTERPRET=1")
    return _probe_compiler(declared)


_COMPILED = Capabilities(
    devices=("cuda",),
    dtypes=(*HALF_DTYPES, torch.float32),
    features=Feature.WINDOW
    | Feature.SOFTCAP
    | Feature.KEY_MASK
    | Feature.BANDED_KEY_MASK
    | Feature.PATTERN
    | Feature.DROPOUT
    | Feature.VIDEO_SPARSE
    | Feature.BACKWARD
    | Feature.DETERMINISTIC_BACKWARD
    | EIGHT_BIT_FEATURES,
    rules=BlockRules(batching="any"),
    archs=range(80, 130),
    head_dims=_HEAD_DIMS,
    mixed_head_dims=_HeadDimPairs(),
    gaps=tuple(Gap(feature, archs=range(80, 89)) for feature in EIGHT_BIT_FEATURES),  # these GPUs have no FP8
    sparse_head_dims=sparse.HEAD_DIMS,
    sparse_dtypes=sparse.DTYPES,
)
# The interpreter multiplies the bit patterns of bf16 values.
_INTERPRETED = replace(_COMPILED, devices=("cpu",), dtypes=(torch.float16, torch.float32), archs=None, gaps=())

BACKENDS: tuple[Backend, ...] = (
    Backend(
        "triton", "Triton", _COMPILED, _kernel, _probe_compiler, install="pip install 'triton>=3.6'", ran_on="H100"
    ),
    Backend(
        "triton",
        "Triton interpreter",
        _INTERPRETED,
        _kernel,
        _probe_interpreter,
        install="pip install 'triton>=3.6' 'numpy<2.4', and set TRITON_INTERPRET=1",
        ran_on="CPU",
    ),
)
