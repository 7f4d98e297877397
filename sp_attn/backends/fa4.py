"""FlashAttention-4."""

import importlib
from importlib import metadata

from torch import Tensor

from sp_attn.backends.base import HALF_DTYPES, Backend, Capabilities, Feature, Gap, KernelParams, require_version
from sp_attn.backends.flash_family import FLASH_FEATURES, FlashKernel, Segments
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
        out, lse, *_ = self.library._flash_attn_fwd(q, k, v, return_lse=True, **varlen, **self.options)
        return out, lse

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
    # Asked of the distribution, since FlashAttention-2 bundles a preview under the same module name.
    require_version("flash-attn-4", metadata.version("flash-attn-4"), "4.0.0b43")
    try:
        importlib.import_module(_MODULE)
    except (AttributeError, OSError, RuntimeError) as error:  # its compiler's API changes between releases
        raise ImportError(f"FlashAttention-4 failed to load: {error}") from error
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
            gaps=(Gap(Feature.BACKWARD, archs=(90,), head_dims=(192,), grouped_heads=True),),
        ),
        kernel=Fa4Kernel,
        probe=_probe,
        install="pip install 'flash-attn-4>=4.0.0b43'",
    ),
)
