"""Our own flash attention for Hopper GPUs. It takes any blocks, but nothing that is decided pair by pair."""

from dataclasses import replace
from functools import cache, partial
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from sp_attn.backends.base import (
    EIGHT_BIT_FEATURES,
    FLASH_HEAD_DIMS,
    HALF_DTYPES,
    Backend,
    Capabilities,
    Feature,
    Gap,
    Kernel,
    KernelParams,
    require_version,
)
from sp_attn.kernels.attention.bands import Bands
from sp_attn.kernels.fastest import has_triton
from sp_attn.kernels.hopper.backward_jobs import divide_backward
from sp_attn.plan.geometry.blocks import Block, BlockRules

if TYPE_CHECKING:
    from sp_attn.kernels.hopper.launch import Backward, Forward

_WIDE_HEADS = range(136, 257, 8)  # their sums do not fit the registers beside a second set


class HopperKernel(Kernel):
    """Each pass is set up when it first runs, since another backend often takes the other."""

    def __init__(self, blocks: tuple[Block, ...], params: KernelParams) -> None:
        super().__init__(blocks, params)
        self._bands = bands = Bands(blocks, params.device)
        self._forward = cache(partial(_forward, bands, params))
        self._backward = cache(partial(_backward, blocks, bands, params))

    def forward(self, q: Tensor, k: Tensor, v: Tensor, key_mask: Tensor | None) -> tuple[Tensor, Tensor]:
        self._bands.check_lengths(q, k)
        if self.params.is_rounded:
            return self._forward().in_8_bits(q, k, v, self.head_scales)
        return self._forward().in_16_bits(q, k, v)

    def backward(
        self, dout: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, key_mask: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        self._bands.check_lengths(q, k)
        return self._backward().run(dout, q, k, v, out, lse)


def _forward(bands: Bands, params: KernelParams) -> "Forward":
    from sp_attn.kernels.hopper import launch, variants

    rounding = params.rounding if params.is_rounded else None
    variant = variants.forward_variant(params.dtype, params.head_dim, params.value_dim, params.scale, rounding)
    return launch.Forward(variant, bands, params.device, params.scale, _processors(params))


def _backward(blocks: tuple[Block, ...], bands: Bands, params: KernelParams) -> "Backward":
    from sp_attn.kernels.hopper import launch, variants

    variant = variants.backward_variant(params.dtype, params.head_dim, params.value_dim)
    sequences, group = params.batch * params.kv_heads, params.heads // params.kv_heads
    division = divide_backward(blocks, sequences, group, variant.owned, variant.walked, _processors(params))
    return launch.Backward(variant, bands, params.device, params.scale, division)


def _processors(params: KernelParams) -> int:
    return max(torch.cuda.get_device_properties(params.device).multi_processor_count - params.sm_margin, 1)


def _probe(declared: Capabilities) -> Capabilities:
    if torch.version.cuda is None:  # under ROCm, an MI200 also has the device type "cuda" and capability 9.0
        raise ModuleNotFoundError("this build of PyTorch is not for CUDA")
    from sp_attn.support.cuda_driver import compiler_version, driver_version

    compiler, driver = compiler_version(), driver_version()
    require_version("NVRTC", "{}.{}".format(*compiler), "12.6")
    if compiler[0] > driver[0]:
        raise ImportError(
            f"a driver for CUDA {driver[0]} cannot load what NVRTC {compiler[0]} compiles; "
            f"update the driver, or install cuda-bindings {driver[0]}"
        )
    return declared if has_triton() else replace(declared, features=declared.features & ~EIGHT_BIT_FEATURES)


BACKENDS = (
    Backend(
        name="hopper",
        label="CUDA C++",
        capabilities=Capabilities(
            devices=("cuda",),
            dtypes=HALF_DTYPES,
            features=Feature.WINDOW | Feature.BACKWARD | EIGHT_BIT_FEATURES,
            rules=BlockRules(batching="any"),
            archs=(90,),
            head_dims=FLASH_HEAD_DIMS,
            mixed_head_dims=((192, 128),),
            gaps=tuple(Gap(feature, head_dims=_WIDE_HEADS) for feature in Feature.BACKWARD | EIGHT_BIT_FEATURES),
        ),
        kernel=HopperKernel,
        probe=_probe,
        install="install a build of PyTorch for CUDA 13, which brings cuda-bindings and NVRTC",
        ran_on="H100",
    ),
)
