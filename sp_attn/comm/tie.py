"""Keeping the ranks' backwards in step where their autograd graphs differ."""

from typing import Any

import torch
from torch import Tensor


def tie(x: Tensor, *earlier: Tensor) -> Tensor:
    """`x`, whose backward also runs the backwards of `earlier`, and adds nothing to their gradients.

    A rank that makes no use of what an exchange brought must still take part in that exchange's backward. An empty
    tensor passes zeros back, so that the weights behind it get a gradient on every rank, as DDP requires.
    """
    return _Tie.apply(x, *earlier) if torch.is_grad_enabled() else x


class _Tie(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, *earlier: Tensor) -> Tensor:
        ctx.zeros = [None if each.numel() else torch.zeros_like(each) for each in earlier]
        # Checkpointing recomputes only up to the last saved tensor. This makes every rank repeat the same exchanges.
        ctx.save_for_backward(x.new_empty(0))
        return x.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        _ = ctx.saved_tensors
        return gradient, *ctx.zeros
