"""FlashAttention for Ascend NPUs, from the `flash-attn-npu` package."""

import importlib
from dataclasses import replace
from types import ModuleType

import torch
from torch import Tensor

from sp_attn.backends.base import FLASH_HEAD_DIMS, HALF_DTYPES, Backend, Capabilities, Feature, KernelParams
from sp_attn.backends.flash_family import FlashKernel, Segments, out_and_lse
from sp_attn.plan.geometry.blocks import Block, BlockRules

_NAME, _EARLIER_NAME = "flash_attn_npu_3", "flash_attn_npu_v3"
_BACKWARD = Feature.BACKWARD | Feature.DETERMINISTIC_BACKWARD
_BACKWARD_DIM_MULTIPLE = 64
_IMPORT_FAILURES = (ImportError, AttributeError, OSError, RuntimeError)  # the import queries the NPU
_INSTALL = "pip install flash-attn-npu --no-build-isolation (after CANN 8.5 or later, and torch-npu)"


def _import_interface() -> ModuleType:
    """The submodule that the package has chosen for this machine's chip."""
    failures = []
    for name in (_NAME, _EARLIER_NAME):
        try:
            return importlib.import_module(importlib.import_module(name).flash_attn_func.__module__)
        except _IMPORT_FAILURES as error:
            failures.append(f"{name}: {error}")
    raise ImportError("; ".join(failures))


class AscendKernel(FlashKernel):
    """Takes one block, so `segments` is None. The library reads every tensor as if it were contiguous."""

    def __init__(self, blocks: tuple[Block, ...], params: KernelParams) -> None:
        super().__init__(blocks, params)
        self.library = _import_interface()
        self.options = {"softmax_scale": params.scale, "softcap": params.softcap}

    def _forward(self, q: Tensor, k: Tensor, v: Tensor, segments: Segments | None) -> tuple[Tensor, Tensor]:
        result = self.library.flash_attn_func(
            *(q.contiguous(), k.contiguous(), v.contiguous()),
            causal=self.causal,
            window_size=self.window,
            return_attn_probs=True,
            **self.options,
        )
        return out_and_lse(result, "flash-attn-npu")

    def _backward(
        self, dout: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, segments: Segments | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        dim = self.params.head_dim
        padding = (0, -dim % _BACKWARD_DIM_MULTIPLE)
        dout, q, k, v, out = (torch.nn.functional.pad(x, padding).contiguous() for x in (dout, q, k, v, out))
        dq, dk, dv = (x.new_empty(x.shape) for x in (q, k, v))
        self.library._flash_attn_backward(
            *(dout, q, k, v, out, lse),
            dq=dq,
            dk=dk,
            dv=dv,
            is_causal=self.causal,
            window_size_left=self.window[0],
            window_size_right=self.window[1],
            deterministic=self.params.deterministic,
            **self.options,
        )
        return dq[..., :dim], dk[..., :dim], dv[..., :dim]


class Ascend950Kernel(AscendKernel):
    """On this chip `flash_attn_func` returns the LSE as [batch, rows, heads]."""

    def _forward(self, q: Tensor, k: Tensor, v: Tensor, segments: Segments | None) -> tuple[Tensor, Tensor]:
        out, lse = super()._forward(q, k, v, segments)
        return out, lse.transpose(1, 2)


def _kernel_for_chip(blocks: tuple[Block, ...], params: KernelParams) -> AscendKernel:
    return (Ascend950Kernel if _is_950(_import_interface()) else AscendKernel)(blocks, params)


def _is_950(interface: ModuleType) -> bool:
    return interface.__name__.endswith("_950")


class EarlyAscendKernel(FlashKernel):
    """Release 0.1 has only the KV-cache call, whose LSE is [batch, rows, heads]."""

    def __init__(self, blocks: tuple[Block, ...], params: KernelParams) -> None:
        super().__init__(blocks, params)
        self.library = importlib.import_module(_EARLIER_NAME)

    def _forward(self, q: Tensor, k: Tensor, v: Tensor, segments: Segments | None) -> tuple[Tensor, Tensor]:
        result = self.library.flash_attn_with_kvcache(
            *(q.contiguous(), k.contiguous(), v.contiguous()),
            cache_seqlens=k.shape[1],
            softmax_scale=self.params.scale,
            causal=self.causal,
            num_splits=1,
            return_softmax_lse=True,
        )
        out, lse = out_and_lse(result, "flash-attn-npu")
        return out, lse.transpose(1, 2)


def _probe(declared: Capabilities) -> Capabilities:
    interface = _import_interface()
    if _is_950(interface):
        return replace(declared, features=Feature.NONE, head_dims=(64, 128))
    if not hasattr(interface, "_flash_attn_backward"):
        return replace(declared, features=declared.features & ~_BACKWARD)
    return declared


def _probe_early(declared: Capabilities) -> Capabilities:
    try:
        version = importlib.import_module(_EARLIER_NAME).__version__
    except _IMPORT_FAILURES as error:
        raise ImportError(f"{_EARLIER_NAME}: {error}") from error
    if not version.startswith("0.1."):
        raise ImportError(f"{_EARLIER_NAME} is release {version}, whose LSE layout may differ from 0.1's")
    return declared


_CAPABILITIES = Capabilities(
    devices=("npu",),
    dtypes=HALF_DTYPES,
    features=Feature.WINDOW | Feature.SOFTCAP | _BACKWARD,
    rules=BlockRules("single"),
    head_dims=FLASH_HEAD_DIMS,
)

BACKENDS = (
    Backend(
        name="ascend",
        label="flash-attn-npu",
        capabilities=_CAPABILITIES,
        kernel=_kernel_for_chip,
        probe=_probe,
        install=_INSTALL,
    ),
    Backend(
        name="ascend",
        label="flash-attn-npu 0.1",
        capabilities=replace(_CAPABILITIES, features=Feature.NONE),
        kernel=EarlyAscendKernel,
        probe=_probe_early,
        install=_INSTALL,
    ),
)
