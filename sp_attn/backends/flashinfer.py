"""FlashInfer's prefill kernel, and what it shares with the TRT-LLM kernels that the same library ships."""

import importlib
import math
from abc import abstractmethod
from types import ModuleType

import torch
from torch import Tensor

from sp_attn.backends.base import HALF_DTYPES, Backend, Capabilities, Feature, Kernel, KernelParams, require_version
from sp_attn.errors import UnsupportedError
from sp_attn.plan.geometry.blocks import CAUSAL, FULL, Block, BlockRules

_OLDEST = "0.7.6"
INSTALL = f"pip install 'flashinfer-python>={_OLDEST}' (it compiles its kernels with nvcc at first use)"


def import_prefill() -> ModuleType:
    try:
        prefill = importlib.import_module("flashinfer.prefill")
    except (OSError, RuntimeError) as error:  # the import loads native code and looks for a CUDA toolkit
        raise ImportError(f"FlashInfer failed to load: {error}") from error
    require_version("FlashInfer", importlib.import_module("flashinfer").__version__, _OLDEST)
    return prefill


def from_log2(lse: Tensor) -> Tensor:
    return lse * math.log(2)


class SequenceKernel(Kernel):
    """Takes one full or causal block, a batch row at a time.

    Given input that they cannot handle, these kernels return garbage or end the process. So the limits are
    checked here as well as where a backend is chosen.
    """

    def __init__(self, blocks: tuple[Block, ...], params: KernelParams, limits: Capabilities) -> None:
        super().__init__(blocks, params)
        self.block = blocks[0]
        self.causal = self.block.band == CAUSAL
        if refused := self._outside(limits):
            raise UnsupportedError(f"{type(self).__name__}: unsupported {refused}; use backend='auto'")

    def _outside(self, limits: Capabilities) -> str | None:
        params, block = self.params, self.block
        dims = params.head_dim, params.value_dim
        if dims not in {*((dim, dim) for dim in limits.head_dims or ()), *(limits.mixed_head_dims or ())}:
            return f"head dim {params.head_dim} with value dim {params.value_dim}"
        if params.dtype not in limits.dtypes:
            return f"dtype {params.dtype}"
        if len(self.blocks) > 1 or block.band not in (FULL, CAUSAL) or (self.causal and block.rows > block.keys):
            return f"blocks {self.blocks}"
        if params.scale <= 0:  # rows are shifted by their largest unscaled score, and 0 can mean the default
            return f"softmax_scale {params.scale}"
        if params.softcap and Feature.SOFTCAP not in limits.features:
            return "softcap"
        if params.skip_threshold is not None and Feature.SKIP_SOFTMAX not in limits.features:
            return "skip_softmax"
        return None

    @abstractmethod
    def _attend(self, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        """[tokens, heads, dim] in; out [rows, heads, value_dim] and the natural-log LSE [rows, heads]."""

    def forward(self, q: Tensor, k: Tensor, v: Tensor, key_mask: Tensor | None) -> tuple[Tensor, Tensor]:
        if key_mask is not None:
            raise UnsupportedError(f"{type(self).__name__} does not support attn_mask (key_mask); use backend='auto'")
        self._check_planned(q, k, v)
        q, k, v = q.detach(), k.detach(), v.detach()  # DLPack refuses tensors that require gradients
        with torch.cuda.device_of(q):  # not every launcher switches to its tensors' device
            results = [self._attend(q[row], k[row], v[row]) for row in range(len(q))]
        out, lse = (torch.stack(x) if len(x) > 1 else x[0].unsqueeze(0) for x in zip(*results, strict=True))
        return out, lse.transpose(1, 2).contiguous()

    def _check_planned(self, q: Tensor, k: Tensor, v: Tensor) -> None:
        params, block = self.params, self.block
        planned = [
            (params.dtype, block.rows, params.heads, params.head_dim),
            (params.dtype, block.keys, params.kv_heads, params.head_dim),
            (params.dtype, block.keys, params.kv_heads, params.value_dim),
        ]
        given = [(x.dtype, *x.shape[1:]) for x in (q, k, v)]
        if given != planned:
            raise ValueError(f"{type(self).__name__} was planned for q, k, v of {planned}, but got {given}")


_PREFILL = Capabilities(
    devices=("cuda",),
    dtypes=HALF_DTYPES,
    features=Feature.NONE,
    rules=BlockRules("single"),
    archs=range(80, 130),
    head_dims=(64, 128, 256),
    mixed_head_dims=((192, 128),),
)


class PrefillKernel(SequenceKernel):
    def __init__(self, blocks: tuple[Block, ...], params: KernelParams) -> None:
        super().__init__(blocks, params, _PREFILL)
        self.prefill = import_prefill()

    def _attend(self, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        out, lse = self.prefill.single_prefill_with_kv_cache(
            q, k, v, causal=self.causal, kv_layout="NHD", sm_scale=self.params.scale, return_lse=True
        )
        return out, from_log2(lse)


def probe_prefill(declared: Capabilities) -> Capabilities:
    import_prefill()
    return declared


BACKENDS = (
    Backend(
        name="flashinfer",
        label="FlashInfer prefill",
        capabilities=_PREFILL,
        kernel=PrefillKernel,
        probe=probe_prefill,
        install=INSTALL,
        ran_on="H100",
    ),
)
