"""FlashAttention-4."""

import importlib
import inspect

from torch import Tensor

from sp_attn.backends.base import HALF_DTYPES, Backend, Capabilities, KernelParams
from sp_attn.backends.flash_family import FLASH_FEATURES, FlashKernel, Segments, out_and_lse
from sp_attn.plan.geometry.blocks import Block, BlockRules

_MODULE = "flash_attn.cute.interface"


class Fa4Kernel(FlashKernel):
    def __init__(self, blocks: tuple[Block, ...], params: KernelParams) -> None:
        super().__init__(blocks, params)
        self.library = importlib.import_module(_MODULE)
        left, right = (None if side < 0 else side for side in self.window)
        self.options = {
            "softmax_scale": params.scale,
            "causal": self.causal,
            "window_size_left": left,
            "window_size_right": right,
            "softcap": params.softcap,
        }

    def _forward(self, q: Tensor, k: Tensor, v: Tensor, segments: Segments | None) -> tuple[Tensor, Tensor]:
        varlen = segments._asdict() if segments else {}
        result = self.library._flash_attn_fwd(q, k, v, return_lse=True, **varlen, **self.options)
        return out_and_lse(result, "FlashAttention-4")

    def _backward(
        self, dout: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, segments: Segments | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        varlen = segments._asdict() if segments else {}
        dq, dk, dv = self.library._flash_attn_bwd(
            q,
            k,
            v,
            out=out,
            dout=dout,
            lse=lse,
            deterministic=self.params.deterministic,
            **varlen,
            **self.options,
        )
        return dq, dk, dv


def _probe(declared: Capabilities) -> Capabilities:
    try:
        library = importlib.import_module(_MODULE)
    except (AttributeError, OSError, RuntimeError) as error:  # its compiler's API changes between releases
        raise ImportError(f"FlashAttention-4 failed to load: {error}") from error
    # FlashAttention-2 bundles a preview under the same module name.
    if not {"return_lse", *Segments._fields} <= inspect.signature(library._flash_attn_fwd).parameters.keys():
        raise ModuleNotFoundError(f"{_MODULE} is a preview that predates FlashAttention-4")
    return declared


BACKENDS = (
    Backend(
        name="fa4",
        label="FlashAttention-4",
        capabilities=Capabilities(
            devices=("cuda",),
            dtypes=HALF_DTYPES,
            features=FLASH_FEATURES,
            rules=BlockRules("varlen"),
            archs=range(90, 120),
            head_dims=range(8, 129, 8),
            mixed_head_dims=((192, 128),),
        ),
        kernel=Fa4Kernel,
        probe=_probe,
        install="pip install --pre flash-attn-4",
    ),
)
