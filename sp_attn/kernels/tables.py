"""Small index tables that a plan keeps on the device."""

from collections.abc import Sequence

import torch
from torch import Tensor


def upload(values: Sequence | Tensor, device: torch.device, dtype: torch.dtype = torch.int32) -> Tensor:
    """Copy host values to `device` without waiting for the work queued there."""
    with torch.inference_mode(False):  # a cached table may later serve a call that needs gradients
        host = torch.as_tensor(values, dtype=dtype, device="cpu")
        if device.type == "cuda":
            return host.pin_memory().to(device, non_blocking=True)
        return host.to(device)
