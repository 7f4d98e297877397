"""Accumulators for results that come in parts. A lone part that covers everything is passed on untouched."""

import torch
from torch import Tensor

from sp_attn.dtypes import accumulation_dtype
from sp_attn.kernels.merge import finite, merge


def rows_of(x: Tensor, rows: slice, dim: int = 1) -> Tensor:
    length = rows.stop - rows.start
    return x if length == x.shape[dim] else x.narrow(dim, rows.start, length)


class Sum:
    """The gradient of a tensor [batch, rows, heads, dim], summed in fp32."""

    def __init__(self, like: Tensor) -> None:
        self._like = like
        self._total: Tensor | None = None

    def add(self, rows: slice, part: Tensor) -> None:
        if self._total is None and part.shape == self._like.shape:
            self._total = part
        else:
            rows_of(self.buffer(), rows).add_(part)

    def buffer(self) -> Tensor:
        """The running total, for adding to in place."""
        dtype = accumulation_dtype(self._like.dtype)
        self._total = (
            self._like.new_zeros(self._like.shape, dtype=dtype) if self._total is None else self._total.to(dtype)
        )
        return self._total

    def result(self) -> Tensor:
        return self._like.new_zeros(self._like.shape) if self._total is None else self._total.to(self._like.dtype)


class SoftmaxSum:
    """Attention of `q` over keys that come in parts, of which a row gets at most `parts`."""

    def __init__(self, q: Tensor, value_dim: int, parts: int) -> None:
        self._q, self._value_dim = q, value_dim
        # Kernels round each part to q's dtype. With two parts, merging in that dtype rounds no more often.
        self._dtype = q.dtype if parts <= 2 else accumulation_dtype(q.dtype)
        self._state: tuple[Tensor, Tensor] | None = None

    def add(self, rows: slice, part_out: Tensor, part_lse: Tensor) -> None:
        if self._state is None and part_out.shape[1] == self._q.shape[1]:
            self._state = part_out if part_out.dtype == self._dtype else part_out.to(self._dtype), part_lse
        else:
            out, lse = self._current()
            merge(rows_of(out, rows), rows_of(lse, rows, 2), part_out, part_lse)

    def add_sinks(self, sinks: Tensor) -> None:
        """A sink is one more key, whose value is zero."""
        out, lse = self._current()
        total = torch.logaddexp(lse, sinks.to(lse.dtype).unsqueeze(1))
        out.mul_((lse - finite(total)).exp().transpose(1, 2).unsqueeze(3))
        self._state = out, total

    def result(self) -> tuple[Tensor, Tensor]:
        out, lse = self._current()
        return out if out.dtype == self._q.dtype else out.to(self._q.dtype), lse

    def _current(self) -> tuple[Tensor, Tensor]:
        if self._state is None:
            q = self._q
            batch, rows, heads, _ = q.shape
            self._state = (
                q.new_zeros(batch, rows, heads, self._value_dim, dtype=self._dtype),
                q.new_full((batch, heads, rows), -torch.inf, dtype=accumulation_dtype(q.dtype)),
            )
        return self._state
