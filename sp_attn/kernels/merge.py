"""Merging attention over one set of keys into attention over another, by their LSEs."""

from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor

from sp_attn.kernels import has_triton


def finite(lse: Tensor) -> Tensor:
    """The LSE with 0 for rows that see nothing, so that subtracting it gives no NaN."""
    return lse.nan_to_num(nan=torch.nan, posinf=torch.inf, neginf=0.0)


def merge(out: Tensor, lse: Tensor, part_out: Tensor, part_lse: Tensor) -> None:
    """Update `out` [batch, rows, heads, dim] and `lse` [batch, heads, rows] in place."""
    _implementation(out.is_cuda and lse.dtype == torch.float32)(out, lse, part_out, part_lse)


@cache
def _implementation(fits_triton: bool) -> Callable[[Tensor, Tensor, Tensor, Tensor], None]:
    if fits_triton and has_triton():
        from sp_attn.kernels.merge_triton import merge_triton

        return merge_triton
    return merge_plain


def merge_plain(out: Tensor, lse: Tensor, part_out: Tensor, part_lse: Tensor) -> None:
    # Weights come from the difference to the larger LSE, not to the merged one, whose rounding would scale them.
    top = finite(torch.maximum(lse, part_lse))
    old, new = (lse - top).exp(), (part_lse - top).exp()
    total = old + new
    lse.copy_(top + total.log())
    old, new = ((weight / total.clamp(min=1)).transpose(1, 2).unsqueeze(3) for weight in (old, new))
    out.copy_(out * old + part_out * new)
