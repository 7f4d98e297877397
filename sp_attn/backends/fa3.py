"""FlashAttention-3: the full build, and PyPI's forward-only `fa3-fwd`."""

import importlib
import math
from collections.abc import Callable
from dataclasses import replace
from functools import cache, cached_property, partial
from types import ModuleType
from typing import NamedTuple

import torch
from torch import Tensor

from sp_attn.backends.base import FLASH_HEAD_DIMS, HALF_DTYPES, Backend, Capabilities, Feature, Gap, KernelParams
from sp_attn.backends.flash_family import FLASH_FEATURES, FlashKernel, Segments, out_and_lse, without_dispatcher
from sp_attn.kernels.merge import merge_weights
from sp_attn.plan.geometry.blocks import FULL, Block, BlockRules

_DECODE_ROWS = 16
_MOST_TILE_KEYS = 256  # more than any of FA3's tiles has
_BACKWARD = Feature.BACKWARD | Feature.DETERMINISTIC_BACKWARD
_FEATURES_BY_FLAG = {
    "BACKWARD": _BACKWARD,
    "LOCAL": Feature.WINDOW,
    "SOFTCAP": Feature.SOFTCAP,
    "FP8": Feature.FP8_BY_HEAD,
}


class _Build(NamedTuple):
    module: str
    config: str
    bind_forward: Callable[..., Callable]

    def disabled(self) -> set[str]:
        """Features can be compiled out of FA3 while their functions remain, so only the build's flags tell."""
        flags = importlib.import_module(self.config).CONFIG["build_flags"]
        return {flag.rpartition("_DISABLE_")[2] for flag, value in flags.items() if value}


class Fa3Kernel(FlashKernel):
    def __init__(self, build: _Build, blocks: tuple[Block, ...], params: KernelParams, splits: int = 1) -> None:
        super().__init__(blocks, params)
        self.library = importlib.import_module(build.module)
        self.is_dense = len(blocks) == 1
        # Each argument costs host time, so those at the library's default are left out.
        self.options: dict[str, float] = {"softmax_scale": params.scale}
        if self.window != FULL:
            self.options.update(window_size_left=self.window[0], window_size_right=self.window[1])
        if params.softcap:
            self.options["softcap"] = params.softcap
        if params.sm_margin:
            self.options["sm_margin"] = params.sm_margin
        self._call_forward = build.bind_forward(self.library, self.causal, num_splits=splits, **self.options)

    def forward(self, q: Tensor, k: Tensor, v: Tensor, key_mask: Tensor | None) -> tuple[Tensor, Tensor]:
        if key_mask is None and self.is_dense:  # FA3 marks these empty rows with -inf itself
            return out_and_lse(self._call_forward(q, k, v), "FlashAttention-3")
        return super().forward(q, k, v, key_mask)

    def _forward(self, q: Tensor, k: Tensor, v: Tensor, segments: Segments | None) -> tuple[Tensor, Tensor]:
        varlen = segments._asdict() if segments else {}
        return out_and_lse(self._call_forward(q, k, v, **varlen), "FlashAttention-3")

    def _backward(
        self, dout: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, segments: Segments | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        dq, dk, dv = (x.new_empty(x.shape) for x in (q, k, v))
        without_dispatcher(self.library._flash_attn_backward)(
            *(dout, q, k, v, out, lse),
            dq=dq,
            dk=dk,
            dv=dv,
            is_causal=self.causal,
            deterministic=self.params.deterministic,
            **(segments._asdict() if segments else {}),
            **self.options,
        )
        return dq, dk, dv


class SplitKeysKernel(Fa3Kernel):
    """A few rows would leave most SMs idle, so their keys are attended to in `splits` parts, side by side.

    FA3 gives a part with a NaN score an LSE of -inf, and its own merge then drops the part. So we look at them too.
    """

    def __init__(self, build: _Build, blocks: tuple[Block, ...], params: KernelParams, splits: int) -> None:
        super().__init__(build, blocks, params, splits)
        self.build, self.splits = build, splits

    def forward(self, q: Tensor, k: Tensor, v: Tensor, key_mask: Tensor | None) -> tuple[Tensor, Tensor]:
        if key_mask is not None:
            return self._forward_masked(q, k, v, key_mask)
        out, lse, parts, _ = self._call_forward(q, k, v)  # parts: [splits, batch, heads, rows, dim]
        return out.add_(parts.sum(0).transpose(1, 2), alpha=0), lse  # 0 * NaN is NaN

    def _forward_masked(self, q: Tensor, k: Tensor, v: Tensor, key_mask: Tensor) -> tuple[Tensor, Tensor]:
        """In a varlen call FA3 leaves some parts unwritten. So each part is a block, with its own copy of the rows."""
        out, lse = self._block_per_part.forward(q.repeat(1, self.splits, 1, 1), k, v, key_mask)
        weights, lse = merge_weights(lse.unflatten(2, (self.splits, -1)).movedim(2, 0))  # [splits, batch, heads, rows]
        weighted = out.unflatten(1, (self.splits, -1)) * weights.permute(1, 0, 3, 2).unsqueeze(4)
        return weighted.sum(1).to(q.dtype), lse

    @cached_property
    def _block_per_part(self) -> Fa3Kernel:
        rows, keys = self.blocks[0].rows, self.blocks[0].keys
        cuts = [keys * part // self.splits for part in range(self.splits + 1)]
        blocks = (Block(part * rows, (part + 1) * rows, cuts[part], cuts[part + 1]) for part in range(self.splits))
        return Fa3Kernel(self.build, tuple(blocks), self.params)


class Fp8Kernel(Fa3Kernel):
    """Rows that share their head's scale hold nothing but values, so they are FP8 tensors as they lie."""

    def forward(self, q: Tensor, k: Tensor, v: Tensor, key_mask: Tensor | None) -> tuple[Tensor, Tensor]:
        out, lse = self._forward(q, k, v, None) if self.is_dense else FlashKernel.forward(self, q, k, v, key_mask)
        return out.to(self.params.dtype), lse  # FA3's is bf16

    def _forward(self, q: Tensor, k: Tensor, v: Tensor, segments: Segments | None) -> tuple[Tensor, Tensor]:
        assert self.head_scales is not None
        q_scale, k_scale = self.head_scales
        varlen = segments._asdict() if segments else {}
        if segments:  # it wants a row of scales for each segment
            per_batch_row = (len(segments.cu_seqlens_q) - 1) // self.params.batch
            q_scale, k_scale = (x.repeat_interleave(per_batch_row, 0) for x in self.head_scales)
        operands = (x.view(torch.float8_e4m3fn) for x in (q, k, v))
        result = self._call_forward(*operands, q_descale=q_scale, k_descale=k_scale, **varlen)
        return out_and_lse(result, "FlashAttention-3")


def _kernel_for_shape(build: _Build, blocks: tuple[Block, ...], params: KernelParams) -> Fa3Kernel:
    if params.is_rounded:
        return Fp8Kernel(build, blocks, params)
    if len(blocks) > 1 or blocks[0].rows > _DECODE_ROWS:
        return Fa3Kernel(build, blocks, params)
    # Parts are equal runs of whole tiles. With at least splits^2 tiles, none of them is empty and so left unwritten.
    splits = math.isqrt(blocks[0].keys // _MOST_TILE_KEYS)
    if splits > 1:
        splits = min(splits, _most_splits(build, params.device, params.batch * params.kv_heads))
    return SplitKeysKernel(build, blocks, params, splits) if splits > 1 else Fa3Kernel(build, blocks, params)


@cache
def _most_splits(build: _Build, device: torch.device, sequences: int) -> int:
    """As many as give each SM one part of one KV head."""
    if "SPLIT" in build.disabled():
        return 1
    return torch.cuda.get_device_properties(device).multi_processor_count // sequences


def _bind_wrapper(library: ModuleType, causal: bool, **options: float) -> Callable:
    return partial(without_dispatcher(library._flash_attn_forward), causal=causal, **options)


def _bind_operator(library: ModuleType, causal: bool, **options: float) -> Callable:
    """`fa3-fwd`'s operator itself: its Python wrapper would double the host time of a call."""
    return partial(library.fa3_fwd_cuda.fwd.default, is_causal=causal, **options)


def _probe(build: _Build, declared: Capabilities) -> Capabilities:
    importlib.import_module(build.module)
    disabled = build.disabled()
    features = declared.features
    for flag in disabled & _FEATURES_BY_FLAG.keys():
        features &= ~_FEATURES_BY_FLAG[flag]
    rules = declared.rules
    if "VARLEN" in disabled:
        features, rules = features & ~Feature.KEY_MASK, BlockRules("single")
    widest = max((dim for dim in (64, 96, 128, 192, 256) if f"HDIM{dim}" not in disabled), default=0)
    return replace(
        declared,
        features=features,
        rules=rules,
        dtypes=tuple(dtype for dtype in declared.dtypes if dtype != torch.float16 or "FP16" not in disabled),
        archs=(90,) if "SM8x" in disabled else declared.archs,
        head_dims=range(8, widest + 1, 8),
        mixed_head_dims=() if disabled & {"HDIM192", "HDIMDIFF192"} else declared.mixed_head_dims,
    )


_FULL_BUILD = _Build("flash_attn_interface", "flash_attn_config", _bind_wrapper)
_FORWARD_BUILD = _Build("fa3_fwd_interface", "fa3_fwd_config", _bind_operator)
_CAPABILITIES = Capabilities(
    devices=("cuda",),
    dtypes=HALF_DTYPES,
    features=FLASH_FEATURES | Feature.FP8_BY_HEAD,
    rules=BlockRules("varlen"),
    archs=range(80, 91),
    head_dims=FLASH_HEAD_DIMS,
    mixed_head_dims=((192, 128),),
    mixed_head_dims_archs=(90,),
    gaps=(
        Gap(Feature.DETERMINISTIC_BACKWARD, head_dims=range(200, 257, 8)),
        Gap(Feature.DETERMINISTIC_BACKWARD, archs=range(80, 90)),  # it takes the flag, but adds to dq in any order
        Gap(Feature.FP8_BY_HEAD, archs=range(80, 90)),
        Gap(Feature.FP8_BY_HEAD, head_dims=range(8, 249, 16)),
    ),
    most_vanishing_keys=32,
)

BACKENDS = (
    Backend(
        name="fa3",
        label="FlashAttention-3",
        capabilities=_CAPABILITIES,
        kernel=partial(_kernel_for_shape, _FULL_BUILD),
        probe=partial(_probe, _FULL_BUILD),
        install="build the `hopper` folder of Dao-AILab/flash-attention",
    ),
    Backend(
        name="fa3",
        label="fa3-fwd",
        capabilities=replace(
            _CAPABILITIES, dtypes=(torch.bfloat16,), features=Feature.SOFTCAP | Feature.KEY_MASK | Feature.FP8_BY_HEAD
        ),
        kernel=partial(_kernel_for_shape, _FORWARD_BUILD),
        probe=partial(_probe, _FORWARD_BUILD),
        install="pip install fa3-fwd",
        ran_on="H100",
    ),
)
