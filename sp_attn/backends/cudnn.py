"""cuDNN's attention, through PyTorch. Fast on shapes that repeat: each new one takes it some 60 ms to plan.

We call the operators directly, since SDPA returns no LSE. So the checks that SDPA makes first are made here, in the
probe and the capabilities, and in `select`.
"""

import math
from dataclasses import replace
from functools import cache, partial

import torch
from torch import Tensor

from sp_attn.backends.base import HALF_DTYPES, Backend, Capabilities, Feature, Kernel, KernelParams
from sp_attn.backends.batch_limit import for_any_batch
from sp_attn.plan.geometry.blocks import CAUSAL, Block, BlockRules

# 9.15.1, which mends lengths that are no multiple of 128. With an older one PyTorch prefers its flash kernel too.
_OLDEST_CUDNN = 91501
_KEY_TILE = 128  # of the backward
_TAIL_KEYS = 32


class CudnnKernel(Kernel):
    """The usual block: one call, with no copy. cuDNN's tensors are [batch, heads, tokens, dim]."""

    def __init__(self, blocks: tuple[Block, ...], params: KernelParams) -> None:
        super().__init__(blocks, params)
        (block,) = blocks
        self.causal = block.band == CAUSAL and block.rows > 1
        self.scale = params.scale
        self._forward = torch._scaled_dot_product_cudnn_attention  # this binding is quicker than `aten`'s
        self._backward = torch.ops.aten._scaled_dot_product_cudnn_attention_backward.default

    def forward(self, q: Tensor, k: Tensor, v: Tensor, key_mask: Tensor | None) -> tuple[Tensor, Tensor]:
        q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
        results = self._forward(q, k, v, None, True, 0.0, self.causal, scale=self.scale)
        return results[0].transpose(1, 2), results[1].squeeze(3)

    def backward(
        self, dout: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, key_mask: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        dout, out = _ordered_like(q, dout, out)
        seed = _unread_seed(self.params.device)
        dq, dk, dv = self._backward(
            *(dout.transpose(1, 2), q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), out.transpose(1, 2)),
            lse.contiguous().unsqueeze(3),
            *(seed, seed, None, None, None, q.shape[1], k.shape[1], 0.0, self.causal),
            scale=self.scale,
        )
        return dq.transpose(1, 2), dk.transpose(1, 2), dv.transpose(1, 2)


class HalfTileKernel(CudnnKernel):
    """For a full block whose keys end in exactly half a tile.

    cuDNN's backward leaves the other half unmasked, with scores of 0. Under an LSE below -88 their weights overflow,
    and dq is NaN. It masks every other remainder, so the last few keys get a call of their own.
    """

    def backward(
        self, dout: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, key_mask: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        dout, out = _ordered_like(q, dout, out)
        lse = lse.contiguous()
        dq, dk, dv = super().backward(dout, q, k[:, :-_TAIL_KEYS], v[:, :-_TAIL_KEYS], out, lse, None)
        tail_dq, tail_dk, tail_dv = super().backward(dout, q, k[:, -_TAIL_KEYS:], v[:, -_TAIL_KEYS:], out, lse, None)
        return dq.add_(tail_dq), torch.cat((dk, tail_dk), 1), torch.cat((dv, tail_dv), 1)


class LoneTokenKernel(Kernel):
    """cuDNN refuses a lone row or a lone key. Passing it twice changes results only by exact factors of two."""

    def __init__(self, blocks: tuple[Block, ...], params: KernelParams) -> None:
        super().__init__(blocks, params)
        (block,) = blocks
        self.lone_row, self.lone_key = block.rows == 1, block.keys == 1
        # A lone row sees every key, and a lone key is seen by every row, so the block is a full one.
        self.kernel = _kernel_for_shape((Block(0, max(block.rows, 2), 0, max(block.keys, 2)),), params)

    def forward(self, q: Tensor, k: Tensor, v: Tensor, key_mask: Tensor | None) -> tuple[Tensor, Tensor]:
        out, lse = self.kernel.forward(_doubled(q), _doubled(k), _doubled(v), None)
        if self.lone_row:
            out, lse = out[:, :1].contiguous(), lse[:, :, :1]
        return out, lse - math.log(2) if self.lone_key else lse

    def backward(
        self, dout: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, key_mask: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        dout, q, k, v, out = map(_doubled, (dout, q, k, v, out))
        dq, dk, dv = self.kernel.backward(dout, q, k, v, out, lse.expand(-1, -1, q.shape[1]), None)
        if self.lone_row:
            dq, dk, dv = dq[:, :1], dk / 2, dv / 2
        if self.lone_key:
            dq, dk, dv = dq / 2, dk[:, :1], dv[:, :1]
        return dq, dk, dv


def _kernel_for_shape(blocks: tuple[Block, ...], params: KernelParams) -> Kernel:
    (block,) = blocks
    if block.rows == 1 or block.keys == 1:
        return LoneTokenKernel(blocks, params)
    if block.keys % _KEY_TILE == _KEY_TILE // 2 and block.band != CAUSAL:  # the causal mask hides the other half
        return HalfTileKernel(blocks, params)
    return CudnnKernel(blocks, params)


def _doubled(x: Tensor) -> Tensor:
    return x.repeat(1, 2, 1, 1) if x.shape[1] == 1 else x


@cache
def _unread_seed(device: torch.device) -> Tensor:
    """The backward wants one even without dropout."""
    return torch.empty((), dtype=torch.int64, device=device)


def _ordered_like(q: Tensor, dout: Tensor, out: Tensor) -> tuple[Tensor, Tensor]:
    """`dout` and `out`, dense and in q's dimension order.

    PyTorch caches cuDNN's backward by the strides of q, k and v alone, and would silently read `out` and `dout`
    with the strides of an earlier call. This order is the one its own forward produces.
    """
    batch_stride, row_stride, head_stride, _ = q.stride()
    if row_stride > head_stride and (batch_stride > row_stride or q.shape[0] == 1):
        return dout.contiguous(), out.contiguous()
    order = sorted(range(4), key=q.stride, reverse=True)
    back = [order.index(dim) for dim in range(4)]
    return dout.permute(order).contiguous().permute(back), out.permute(order).contiguous().permute(back)


def _probe(declared: Capabilities) -> Capabilities:
    if not torch.backends.cudnn.is_available() or torch.version.cuda is None:
        raise ImportError("this build of PyTorch has no cuDNN")
    if (version := torch.backends.cudnn.version() or 0) < _OLDEST_CUDNN:
        raise ImportError(f"cuDNN {version} gets some lengths wrong; {_OLDEST_CUDNN} (9.15.1) or later is needed")
    return declared


_USUAL = Backend(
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
    kernel=partial(for_any_batch, _kernel_for_shape),
    probe=_probe,
    install="install a build of PyTorch for CUDA 13",
    ran_on="H100",
)
_WIDE_HEADS = replace(_USUAL.capabilities, archs=(90,), head_dims=(256,), mixed_head_dims=())

BACKENDS = (_USUAL, replace(_USUAL, label="cuDNN, wide heads", capabilities=_WIDE_HEADS))
