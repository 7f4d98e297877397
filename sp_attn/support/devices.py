"""Facts about a device, and the private shortcuts that a short call needs to reach it in time."""

import math
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor


@cache
def arch_of(device: torch.device) -> int | None:
    """The CUDA compute capability, 90 for 9.0. None for other devices."""
    if device.type != "cuda":
        return None
    major, minor = torch.cuda.get_device_capability(device)
    return 10 * major + minor


def is_capturing(x: Any) -> bool:
    """Whether `x` is a tensor whose work is being captured in a CUDA graph."""
    return isinstance(x, Tensor) and x.is_cuda and torch.cuda.is_current_stream_capturing()


def current_stream_handle(device_index: int) -> int:
    """`torch.cuda.current_stream(device_index).cuda_stream`, which takes twenty times as long."""
    return torch._C._cuda_getCurrentRawStream(device_index)


def spin(cycles: int) -> None:
    """Keep the current stream, and one thread of the GPU, busy."""
    torch.cuda._sleep(cycles)


def quick_allocator(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Callable[[], Tensor]:
    """`torch.empty` with these arguments. On the current GPU it is the quicker call that Inductor uses."""
    if device.type != "cuda":
        return partial(torch.empty, shape, dtype=dtype, device=device)
    strides = tuple(math.prod(max(size, 1) for size in shape[dim + 1 :]) for dim in range(len(shape)))
    guards: Any = torch._C._dynamo.guards  # the type stubs lack it
    return partial(guards._empty_strided_cuda, tuple(shape), strides, dtype)
