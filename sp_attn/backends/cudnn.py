"""cuDNN's attention, through PyTorch. Fast on shapes that repeat: each new one takes it some 60 ms to plan."""

import math
from functools import cache

import torch
from torch import Tensor

from sp_attn.backends.base import HALF_DTYPES, Backend, Capabilities, Feature, Kernel, KernelParams
from sp_attn.plan.geometry.blocks import CAUSAL, Block, BlockRules

aten = torch.ops.aten


class CudnnKernel(Kernel):
    """cuDNN refuses a lone row or a lone key. Passing it twice changes results only by exact factors of two."""

    def __init__(self, blocks: tuple[Block, ...], params: KernelParams) -> None:
        super().__init__(blocks, params)
        (block,) = blocks
        self.lone_row, self.lone_key = block.rows == 1, block.keys == 1
        self.causal = block.band == CAUSAL and not self.lone_row

    def forward(self, q: Tensor, k: Tensor, v: Tensor, key_mask: Tensor | None) -> tuple[Tensor, Tensor]:
        if self.lone_row or self.lone_key:
            q, k, v = map(_doubled, (q, k, v))
        out, lse = torch._scaled_dot_product_cudnn_attention(  # this binding is quicker than `aten`'s
            *(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)),
            None,
            True,
            0.0,
            self.causal,
            scale=self.params.scale,
        )[:2]
        out, lse = out.transpose(1, 2), lse.squeeze(3)
        if self.lone_row:
            out, lse = out[:, :1].contiguous(), lse[:, :, :1]
        return out, lse - math.log(2) if self.lone_key else lse

    def backward(
        self, dout: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, key_mask: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        if self.lone_row or self.lone_key:
            dout, q, k, v, out = map(_doubled, (dout, q, k, v, out))
            lse = lse.expand(-1, -1, q.shape[1])
        dout, q, k, v, out = (x.transpose(1, 2) for x in (dout, q, k, v, out))
        seed = _unread_seed(self.params.device)
        gradients = aten._scaled_dot_product_cudnn_attention_backward.default(
            *(_ordered_like(q, dout), q, k, v, _ordered_like(q, out), lse.contiguous().unsqueeze(3)),
            *(seed, seed, None, None, None, q.shape[2], k.shape[2], 0.0, self.causal),
            scale=self.params.scale,
        )
        dq, dk, dv = (x.transpose(1, 2) for x in gradients)
        if self.lone_row:
            dq, dk, dv = dq[:, :1], dk / 2, dv / 2
        if self.lone_key:
            dq, dk, dv = dq / 2, dk[:, :1], dv[:, :1]
        return dq, dk, dv


def _doubled(x: Tensor) -> Tensor:
    return x.repeat(1, 2, 1, 1) if x.shape[1] == 1 else x


@cache
def _unread_seed(device: torch.device) -> Tensor:
    """The backward wants one even without dropout."""
    return torch.empty((), dtype=torch.int64, device=device)


def _ordered_like(q: Tensor, x: Tensor) -> Tensor:
    """`x`, dense and in q's dimension order.

    PyTorch caches cuDNN's backward by the strides of q, k and v alone, and would silently read `out` and `dout`
    with the strides of an earlier call. This order is the one its own forward produces.
    """
    order = sorted(range(4), key=q.stride, reverse=True)
    permuted = x.permute(order)
    return x if permuted.is_contiguous() else permuted.contiguous().permute([order.index(dim) for dim in range(4)])


def _probe(declared: Capabilities) -> Capabilities:
    if not torch.backends.cudnn.is_available() or torch.version.cuda is None:
        raise ImportError("this build of PyTorch has no cuDNN")
    return declared


BACKENDS = (
    Backend(
        name="cudnn",
        label="cuDNN",
        capabilities=Capabilities(
            devices=("cuda",),
            dtypes=HALF_DTYPES,
            features=Feature.BACKWARD,
            rules=BlockRules("single", square_causal=True),
            archs=range(80, 130),
            head_dims=range(8, 129, 8),
            mixed_head_dims=((192, 128),),
            mixed_head_dims_archs=(90, 100),
        ),
        kernel=CudnnKernel,
        probe=_probe,
        install="install a CUDA build of PyTorch",
        ran_on="H100",
    ),
)
