"""The precision in which inputs are taken and partial results are kept."""

from typing import Any

import torch
from torch import Tensor


def accumulation_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype == torch.float64 else torch.float32


def autocast_device(x: Any) -> str | None:
    """The type of x's device if autocast is on there. It must be off inside, where it would round our fp32 sums."""
    if not isinstance(x, Tensor):
        return None
    if x.is_cuda or x.is_cpu:
        device = "cuda" if x.is_cuda else "cpu"
    elif not torch.amp.is_autocast_available(device := x.device.type):
        return None
    return device if torch.is_autocast_enabled(device) else None


def follow_autocast(device: str, *inputs: Any) -> list[Any]:
    """Cast as PyTorch's own attention does. Anything invalid is left for the caller to name."""

    def cast(x: Tensor) -> Tensor:
        eligible = isinstance(x, Tensor) and x.is_floating_point() and x.dtype != torch.float64
        return x.to(torch.get_autocast_dtype(device)) if eligible else x

    return [cast(x) for x in inputs]
