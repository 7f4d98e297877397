"""Merging attention over one set of keys into attention over another, by their LSEs."""

import torch
from torch import Tensor

from sp_attn.kernels import runs_triton


def finite(lse: Tensor) -> Tensor:
    """The LSE with 0 for rows that see nothing, so that subtracting it gives no NaN."""
    return lse.nan_to_num(nan=torch.nan, posinf=torch.inf, neginf=0.0)


def merge(out: Tensor, lse: Tensor, part_out: Tensor, part_lse: Tensor) -> None:
    """Update `out` [batch, rows, heads, dim] and `lse` [batch, heads, rows] in place."""
    if runs_triton(out.device.type) and lse.dtype == torch.float32:
        from sp_attn.kernels.merge_triton import merge_triton

        merge_triton(out, lse, part_out, part_lse)
    else:
        merge_plain(out, lse, part_out, part_lse)


def merge_plain(out: Tensor, lse: Tensor, part_out: Tensor, part_lse: Tensor) -> None:
    # Weights come from the difference to the larger LSE, not to the merged one, whose rounding would scale them.
    top = finite(torch.maximum(lse, part_lse))
    old, new = (lse - top).exp(), (part_lse - top).exp()
    total = old + new
    lse.copy_(top + total.log())
    old, new = ((weight / total.clamp(min=1)).transpose(1, 2).unsqueeze(3) for weight in (old, new))
    out.copy_(out * old + part_out * new)
