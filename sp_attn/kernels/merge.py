"""Merging attention over several sets of keys into one, by their LSEs."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor


class Partial(NamedTuple):
    """Attention over some of the keys."""

    out: Tensor  # [batch, rows, heads, dim]
    lse: Tensor  # [batch, heads, rows]


# Merges two or three parts. The output goes to the tensor, which may be any part's, and the LSE to the first part's.
Merger = Callable[[Sequence[Partial], Tensor], None]


def finite(lse: Tensor) -> Tensor:
    """The LSE with 0 for rows that see nothing, so that subtracting it gives no NaN."""
    return lse.nan_to_num(nan=torch.nan, posinf=torch.inf, neginf=0.0)


def merge_weights(lses: Tensor) -> tuple[Tensor, Tensor]:
    """The weight of each part along dimension 0, and the merged LSE."""
    # Weights come from the difference to the largest LSE, not to the merged one, whose rounding would scale them.
    top = finite(lses.amax(0))
    weights = (lses - top).exp()
    total = weights.sum(0)
    return weights / total.clamp(min=1), top + total.log()


def merge_plain(parts: Sequence[Partial], into: Tensor) -> None:
    weights, lse = merge_weights(torch.stack([part.lse for part in parts]))
    parts[0].lse.copy_(lse)
    weights = weights.transpose(2, 3).unsqueeze(4)
    merged = parts[0].out * weights[0]
    for part, weight in zip(parts[1:], weights[1:], strict=True):
        merged.addcmul_(part.out, weight)
    into.copy_(merged)
