"""A base for kernels that need the mask as a tensor: they get a few rows at a time, so it stays small."""

from abc import abstractmethod
from collections.abc import Iterator

import torch
from torch import Tensor

from sp_attn.backends.base import Kernel
from sp_attn.support.dtypes import accumulation_dtype

_CHUNK_ROWS = 256


def hide_masked(x: Tensor, key_mask: Tensor | None) -> Tensor:
    """Zero the masked slots of k or v, which may hold NaN. A per-head mask gives each query head its own."""
    if key_mask is None:
        return x
    if key_mask.shape[1] > x.shape[2]:
        x = x.repeat_interleave(key_mask.shape[1] // x.shape[2], dim=2)
    return torch.where(key_mask.transpose(1, 2).unsqueeze(3), x, 0).contiguous()


def sum_repeated_heads(gradient: Tensor, kv_heads: int) -> Tensor:
    """The adjoint of the repeat in `hide_masked`."""
    return gradient if gradient.shape[2] == kv_heads else gradient.unflatten(2, (kv_heads, -1)).sum(3)


class ChunkedKernel(Kernel):
    """Takes one block. Subclasses attend under `visible`, a bool [batch or 1, heads or 1, rows, keys].

    `kept` is None, or with dropout a bool [batch, heads, rows, keys].
    """

    @abstractmethod
    def _forward_chunk(
        self, q: Tensor, k: Tensor, v: Tensor, visible: Tensor, kept: Tensor | None
    ) -> tuple[Tensor, Tensor]: ...

    @abstractmethod
    def _backward_chunk(
        self,
        dout: Tensor,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        out: Tensor,
        lse: Tensor,
        visible: Tensor,
        kept: Tensor | None,
    ) -> tuple[Tensor, Tensor, Tensor]: ...

    def forward(self, q: Tensor, k: Tensor, v: Tensor, key_mask: Tensor | None) -> tuple[Tensor, Tensor]:
        batch, length, heads, _ = q.shape
        out = q.new_empty(batch, length, heads, v.shape[3])
        lse = q.new_empty(batch, heads, length, dtype=accumulation_dtype(q.dtype))
        self.forward_into(out, lse, q, k, v, key_mask)
        return out, lse

    def forward_into(
        self,
        out: Tensor,
        lse: Tensor,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        key_mask: Tensor | None,
        wanted_rows: Tensor | None = None,
    ) -> None:
        """With `wanted_rows`, a bool [rows], chunks that hold none of them are left as they are."""
        k, v = hide_masked(k, key_mask), hide_masked(v, key_mask)
        for rows, keys, visible, kept in self._chunks(key_mask):
            if wanted_rows is None or wanted_rows[rows].any():
                out[:, rows], lse[:, :, rows] = self._forward_chunk(q[:, rows], k[:, keys], v[:, keys], visible, kept)

    def backward(
        self, dout: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, key_mask: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        kv_heads = k.shape[2]
        k, v = hide_masked(k, key_mask), hide_masked(v, key_mask)
        dq = q.new_empty(q.shape)
        dk, dv = (x.new_zeros(x.shape, dtype=accumulation_dtype(x.dtype)) for x in (k, v))
        for rows, keys, visible, kept in self._chunks(key_mask):
            dq[:, rows], chunk_dk, chunk_dv = self._backward_chunk(
                dout[:, rows], q[:, rows], k[:, keys], v[:, keys], out[:, rows], lse[:, :, rows], visible, kept
            )
            dk[:, keys] += chunk_dk
            dv[:, keys] += chunk_dv
        return dq, sum_repeated_heads(dk, kv_heads).to(q.dtype), sum_repeated_heads(dv, kv_heads).to(q.dtype)

    def _chunks(self, key_mask: Tensor | None) -> Iterator[tuple[slice, slice, Tensor, Tensor | None]]:
        (block,) = self.blocks
        for start in range(0, block.rows, _CHUNK_ROWS):
            stop = min(start + _CHUNK_ROWS, block.rows)
            keys = slice(block.visible(start)[0], block.visible(stop - 1)[1])
            shape = (1, 1, stop - start, keys.stop - keys.start)
            visible = torch.ones(shape, dtype=torch.bool, device=self.params.device)
            diagonal = start + block.keys - block.rows - keys.start
            if block.left >= 0:
                visible.triu_(diagonal - block.left)
            if block.right >= 0:
                visible.tril_(diagonal + block.right)
            rows, kept = slice(start, stop), None
            if pairs := self.pairs and self.pairs.cut(rows, keys):
                if pairs.pattern is not None:
                    visible &= pairs.shown()
                if pairs.seed is not None:
                    kept = pairs.kept(self.params.batch, self.params.heads)
            yield rows, keys, visible if key_mask is None else visible & key_mask[:, :, None, keys], kept
