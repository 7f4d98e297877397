"""Facts about a device."""

from functools import cache

import torch


@cache
def arch_of(device: torch.device) -> int | None:
    """The CUDA compute capability, 90 for 9.0. None for other devices."""
    if device.type != "cuda":
        return None
    major, minor = torch.cuda.get_device_capability(device)
    return 10 * major + minor
