"""Many blocks in one call, for a kernel that takes only one at a time."""

from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor

from sp_attn.backends.base import Kernel, KernelParams
from sp_attn.plan.geometry.blocks import Block
from sp_attn.support.dtypes import accumulation_dtype


class BlockByBlock(Kernel):
    """The blocks share no row and no key, so their results lie side by side and need no merge."""

    def __init__(self, kernel: Callable[..., Kernel], blocks: tuple[Block, ...], params: KernelParams) -> None:
        super().__init__(blocks, params)
        self._kernel_of_shape = cache(lambda rows, keys, band: kernel((Block(0, rows, 0, keys, *band),), params))

    def forward(self, q: Tensor, k: Tensor, v: Tensor, key_mask: Tensor | None) -> tuple[Tensor, Tensor]:
        batch, length, heads, _ = q.shape
        out = q.new_zeros(batch, length, heads, self.params.value_dim, dtype=self.params.dtype)
        lse = q.new_full((batch, heads, length), -torch.inf, dtype=accumulation_dtype(self.params.dtype))
        for block in self.blocks:
            kernel, rows, keys = self._call_of(block)
            mask = None if key_mask is None else key_mask[:, :, keys]
            out[:, rows], lse[:, :, rows] = kernel.forward(q[:, rows], k[:, keys], v[:, keys], mask)
        return out, lse

    def backward(
        self, dout: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, key_mask: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        dq, dk, dv = (x.new_zeros(x.shape) for x in (q, k, v))
        for block in self.blocks:
            kernel, rows, keys = self._call_of(block)
            mask = None if key_mask is None else key_mask[:, :, keys]
            dq[:, rows], dk[:, keys], dv[:, keys] = kernel.backward(
                dout[:, rows], q[:, rows], k[:, keys], v[:, keys], out[:, rows], lse[:, :, rows], mask
            )
        return dq, dk, dv

    def _call_of(self, block: Block) -> tuple[Kernel, slice, slice]:
        kernel = self._kernel_of_shape(block.rows, block.keys, block.band)
        if self.head_scales:
            kernel = kernel.with_head_scales(self.head_scales)
        rows, keys = slice(block.q_start, block.q_stop), slice(block.k_start, block.k_stop)
        return kernel.with_pairs(self.pairs.cut(rows, keys)) if self.pairs else kernel, rows, keys
