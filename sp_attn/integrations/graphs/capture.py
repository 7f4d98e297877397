"""Capturing a function's work on the device in a CUDA graph."""

import gc
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch


def can_capture(device: torch.device) -> bool:
    return device.type == "cuda"


class Pool:
    """Memory that its graphs share. It cannot be used again once the last of them is gone."""

    def __init__(self) -> None:
        self._handle: Any = None

    def capture(self, function: Callable[[], Any], device: torch.device) -> tuple[torch.cuda.CUDAGraph, Any]:
        """The graph, and what `function` returned, which each replay fills."""
        graph = torch.cuda.CUDAGraph()
        # Autocast keeps cast weights until its block ends, so a graph must neither read nor leave any.
        torch.clear_autocast_cache()
        try:
            with _without_garbage_collection(), capturing(graph, self._handle, device):
                outputs = function()
        except BaseException:
            graph.reset()  # a traceback keeps the object, and NCCL would wait for its transfers when its group ends
            raise
        finally:
            torch.clear_autocast_cache()
        self._handle = graph.pool()
        return graph, outputs


@contextmanager
def capturing(graph: torch.cuda.CUDAGraph, pool: Any, device: torch.device) -> Iterator[None]:
    # The outer stream comes back even if the capture cannot end. NCCL's watchdog is a thread that must go on.
    with (
        torch.cuda.device(device),
        torch.cuda.stream(torch.cuda.current_stream()),
        torch.cuda.graph(graph, pool, capture_error_mode="thread_local"),
        _raising_before_a_wait(),
    ):
        yield


@contextmanager
def _without_garbage_collection() -> Iterator[None]:
    """It might destroy another graph, which breaks a capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@contextmanager
def _raising_before_a_wait() -> Iterator[None]:
    """A wait for the device would break the capture, and leave PyTorch's allocator and generator inside it."""
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # that the mode is a prototype
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(before)
