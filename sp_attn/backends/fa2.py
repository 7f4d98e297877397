"""FlashAttention-2."""

import importlib

from torch import Tensor

from sp_attn.backends.base import FLASH_HEAD_DIMS, HALF_DTYPES, Backend, Capabilities, KernelParams, require_version
from sp_attn.backends.flash_family import FLASH_FEATURES, FlashKernel, Segments, without_dispatcher
from sp_attn.plan.geometry.blocks import Block, BlockRules

_MODULE = "flash_attn.flash_attn_interface"


class Fa2Kernel(FlashKernel):
    def __init__(self, blocks: tuple[Block, ...], params: KernelParams) -> None:
        super().__init__(blocks, params)
        self.library = importlib.import_module(_MODULE)
        self.options = {
            "dropout_p": 0.0,
            "softmax_scale": params.scale,
            "causal": self.causal,
            "window_size_left": self.window[0],
            "window_size_right": self.window[1],
            "softcap": params.softcap,
            "alibi_slopes": None,
        }

    def _forward(self, q: Tensor, k: Tensor, v: Tensor, segments: Segments | None) -> tuple[Tensor, Tensor]:
        forward = self.library._flash_attn_varlen_forward if segments else self.library._flash_attn_forward
        out, lse, *_ = without_dispatcher(forward)(q, k, v, *(segments or ()), return_softmax=False, **self.options)
        return out, lse

    def _backward(
        self, dout: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, segments: Segments | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        dq, dk, dv = (x.new_empty(x.shape) for x in (q, k, v))
        backward = self.library._flash_attn_varlen_backward if segments else self.library._flash_attn_backward
        without_dispatcher(backward)(
            *(dout, q, k, v, out, lse, dq, dk, dv),
            *(segments or ()),
            deterministic=self.params.deterministic,
            **self.options,
        )
        return dq, dk, dv


def _probe(declared: Capabilities) -> Capabilities:
    importlib.import_module(_MODULE)
    require_version("flash-attn", importlib.import_module("flash_attn").__version__, "2.7")
    return declared


BACKENDS = (
    Backend(
        name="fa2",
        label="FlashAttention-2",
        capabilities=Capabilities(
            devices=("cuda",),
            dtypes=HALF_DTYPES,
            features=FLASH_FEATURES,
            rules=BlockRules("varlen"),
            archs=range(80, 130),
            head_dims=FLASH_HEAD_DIMS,
        ),
        kernel=Fa2Kernel,
        probe=_probe,
        install="pip install flash-attn --no-build-isolation (it compiles with nvcc, and needs torch 2.13 or older)",
    ),
)
