"""Accumulators for results that come in parts. A lone part that covers everything is passed on untouched."""

import torch
from torch import Tensor

from sp_attn.kernels.merge import Partial, finite, merge
from sp_attn.support.dtypes import accumulation_dtype


def rows_of(x: Tensor, rows: slice, dim: int = 1) -> Tensor:
    length = rows.stop - rows.start
    return x if length == x.shape[dim] else x.narrow(dim, rows.start, length)


class Sum:
    """The gradient of a tensor [batch, rows, heads, dim], summed in fp32."""

    def __init__(self, like: Tensor) -> None:
        self._like = like
        self._total: Tensor | None = None

    def add(self, rows: slice, part: Tensor, last: bool = False) -> None:
        """The `last` part needs no fp32 total: an addition in 16 bits rounds once, as `result` would."""
        if self._total is None and part.shape == self._like.shape:
            self._total = part
        else:
            rows_of(self._total if last and self._total is not None else self.buffer(), rows).add_(part)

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
    """Attention of `q` over keys that come in `parts` parts, of which a row gets at most `depth`.

    Passes over the fp32 total are a ring's largest cost beside attention. So parts are merged two at a time, and
    the first and last merges also convert from and to q's dtype.
    """

    def __init__(self, q: Tensor, value_dim: int, parts: int, depth: int) -> None:
        self._q, self._value_dim, self._parts_to_come = q, value_dim, parts
        # Kernels round each part to q's dtype. With two parts, merging in that dtype rounds no more often.
        self._dtype = q.dtype if depth <= 2 else accumulation_dtype(q.dtype)
        self._total: Partial | None = None
        self._waiting: tuple[slice, Partial] | None = None

    def add(self, rows: slice, part_out: Tensor, part_lse: Tensor) -> None:
        part = Partial(part_out, part_lse)
        self._parts_to_come -= 1
        if self._total is None and part_out.shape[1] == self._q.shape[1]:
            self._total = part
        elif self._waiting and self._waiting[0] == rows:
            self._merge(rows, [self._waiting[1], part], last=not self._parts_to_come)
        else:
            self._merge_waiting()
            if self._parts_to_come and self._current().out.dtype != part_out.dtype:
                self._waiting = rows, part
            else:
                self._merge(rows, [part], last=not self._parts_to_come)

    def add_sinks(self, sinks: Tensor) -> None:
        """A sink is one more key, whose value is zero. It counts as a part, and comes last."""
        self._merge_waiting()
        out, lse = self._current()
        total = torch.logaddexp(lse, sinks.to(lse.dtype).unsqueeze(1))
        out.mul_((lse - finite(total)).exp().transpose(1, 2).unsqueeze(3))
        self._total = Partial(out, total)

    def result(self) -> tuple[Tensor, Tensor]:
        out, lse = self._current()
        return out if out.dtype == self._q.dtype else out.to(self._q.dtype), lse

    def tensors(self) -> list[Tensor]:
        """Those that the next merge reads."""
        return [*(self._total or ()), *(self._waiting[1] if self._waiting else ())]

    def _merge_waiting(self) -> None:
        if self._waiting:
            self._merge(self._waiting[0], [self._waiting[1]], last=False)

    def _merge(self, rows: slice, parts: list[Partial], last: bool) -> None:
        out, lse = self._current()
        self._waiting = None
        if parts[0].out.shape[1] < out.shape[1]:
            out = out if last else out.to(self._dtype)
            into = rows_of(out, rows)
            merge([Partial(into, rows_of(lse, rows, 2)), *parts], into)
        else:
            into = parts[-1].out if last else out  # the newest is usually on the caller's stream
            if not last and out.dtype != self._dtype:
                into = out.new_empty(out.shape, dtype=self._dtype)
            merge([Partial(out, lse), *parts], into)
            out = into
        self._total = Partial(out, lse)

    def _current(self) -> Partial:
        if self._total is None:
            q = self._q
            batch, rows, heads, _ = q.shape
            self._total = Partial(
                q.new_zeros(batch, rows, heads, self._value_dim, dtype=self._dtype),
                q.new_full((batch, heads, rows), -torch.inf, dtype=accumulation_dtype(q.dtype)),
            )
        return self._total
