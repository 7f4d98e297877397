"""Small index tables that are kept on the device from call to call."""

from collections.abc import Callable, Sequence
from typing import Generic, TypeVar

import torch
from torch import Tensor

from sp_attn.errors import UnsupportedError
from sp_attn.support.devices import current_stream_handle

T = TypeVar("T")

# A graph's replays read its tables, and nothing tells us when a graph is gone.
_CAPTURED: set["PerStream"] = set()


def upload(values: Sequence | Tensor, device: torch.device, dtype: torch.dtype = torch.int32) -> Tensor:
    """Copy host values to `device` without waiting for the work queued there."""
    if torch.is_inference_mode_enabled():
        with torch.inference_mode(False):  # a cached table may later serve a call that needs gradients
            return upload(values, device, dtype)
    host = torch.as_tensor(values, dtype=dtype, device="cpu")
    return host.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else host.to(device)


class PerStream(Generic[T]):
    """Something that holds tables, built once for each stream that uses it.

    The stream that reads a table is then the one that wrote it, and the one that may reuse its memory once it is
    dropped. So neither the upload nor an eviction from a cache needs any waiting.
    """

    def __init__(self, build: Callable[[], T], device: torch.device) -> None:
        self._build = build
        self._cuda_index = device.index if device.type == "cuda" else None
        self._by_stream: dict[int, T] = {}
        self._last_by_pass: dict[str, T] = {}

    def for_pass(self, name: str) -> T:
        """`name` is "forward" or "backward". Each uploads tables and compiles kernels when it first runs."""
        stream = 0
        if self._cuda_index is not None:
            if torch.cuda.is_current_stream_capturing():
                return self._for_capture(name)
            stream = current_stream_handle(self._cuda_index)
        if stream not in self._by_stream:
            self._by_stream[stream] = self._build()
        built = self._last_by_pass[name] = self._by_stream[stream]
        return built

    def _for_capture(self, name: str) -> T:
        """Any stream's will do, since a capture starts on an idle device."""
        if name not in self._last_by_pass:
            raise UnsupportedError(
                f"the {name} of this attention call cannot run for the first time during CUDA graph capture. Warm up "
                "first: run it once just before the capture, with the same shapes, arguments and grad mode."
            )
        _CAPTURED.add(self)
        return self._last_by_pass[name]
