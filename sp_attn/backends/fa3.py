"""FlashAttention-3: the full build, and PyPI's forward-only `fa3-fwd`."""

import importlib
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from sp_attn.backends.base import FLASH_HEAD_DIMS, HALF_DTYPES, Backend, Capabilities, Feature, KernelParams
from sp_attn.backends.flash_family import FLASH_FEATURES, FlashKernel, Segments, out_and_lse, without_dispatcher
from sp_attn.plan.geometry.blocks import Block, BlockRules

_DECODE_ROWS = 16
_BACKWARD = Feature.BACKWARD | Feature.DETERMINISTIC_BACKWARD
_FEATURES_BY_FLAG = {"BACKWARD": _BACKWARD, "LOCAL": Feature.WINDOW, "SOFTCAP": Feature.SOFTCAP}


class Fa3Kernel(FlashKernel):
    def __init__(self, module: str, blocks: tuple[Block, ...], params: KernelParams) -> None:
        super().__init__(blocks, params)
        self.library = importlib.import_module(module)
        self.options = {
            "softmax_scale": params.scale,
            "window_size_left": self.window[0],
            "window_size_right": self.window[1],
            "softcap": params.softcap,
            "sm_margin": params.sm_margin,
        }
        # A few rows leave most SMs idle, unless FA3 may share out their keys (0).
        splits = 0 if max(block.rows for block in blocks) <= _DECODE_ROWS else 1
        if hasattr(self.library, "fa3_fwd_cuda"):  # its Python wrapper would double the host time of a call
            forward = partial(self.library.fa3_fwd_cuda.fwd.default, is_causal=self.causal)
        else:
            forward = partial(without_dispatcher(self.library._flash_attn_forward), causal=self.causal)
        self._call_forward = partial(forward, num_splits=splits, **self.options)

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


def _probe(module: str, config: str, declared: Capabilities) -> Capabilities:
    """Features can be compiled out of FA3 while their functions remain, so only the build's flags tell."""
    importlib.import_module(module)
    flags = importlib.import_module(config).CONFIG["build_flags"]
    disabled = {flag.rpartition("_DISABLE_")[2] for flag, value in flags.items() if value}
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


_FULL_BUILD = Capabilities(
    devices=("cuda",),
    dtypes=HALF_DTYPES,
    features=FLASH_FEATURES,
    rules=BlockRules("varlen"),
    archs=range(80, 91),
    head_dims=FLASH_HEAD_DIMS,
    mixed_head_dims=((192, 128),),
    mixed_head_dims_archs=(90,),
    deterministic_head_dims=range(8, 193, 8),
)

BACKENDS = (
    Backend(
        name="fa3",
        label="FlashAttention-3",
        capabilities=_FULL_BUILD,
        kernel=partial(Fa3Kernel, "flash_attn_interface"),
        probe=partial(_probe, "flash_attn_interface", "flash_attn_config"),
        install="build the `hopper` folder of Dao-AILab/flash-attention",
    ),
    Backend(
        name="fa3",
        label="fa3-fwd",
        capabilities=replace(_FULL_BUILD, dtypes=(torch.bfloat16,), features=Feature.SOFTCAP | Feature.KEY_MASK),
        kernel=partial(Fa3Kernel, "fa3_fwd_interface"),
        probe=partial(_probe, "fa3_fwd_interface", "fa3_fwd_config"),
        install="pip install fa3-fwd",
        ran_on="H100",
    ),
)
