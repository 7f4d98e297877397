"""Two ways to occupy a CUDA stream for a given time without taking the SMs that NCCL would."""

import math
from functools import partial
from typing import Protocol

import torch
from torch import Tensor

from benchmarks.replay.timing import seconds_back_to_back
from sp_attn.bench.instruments import MIB


class Hold(Protocol):
    def calibrate(self) -> None: ...

    def __call__(self, seconds: float) -> None:
        """Occupy the current stream."""


class CopyHold:
    """A copy from pinned host memory, sized to last the given time.

    It runs on a copy engine and needs no SM, so it neither waits for a kernel that fills them nor delays one.
    """

    _SMALL_BYTES, _LARGE_BYTES = 1 * MIB, 128 * MIB

    def __init__(self, device: torch.device) -> None:
        self._source = torch.zeros(self._LARGE_BYTES, dtype=torch.uint8, pin_memory=True)
        self._sink = torch.empty(self._LARGE_BYTES, dtype=torch.uint8, device=device)
        self._copies: dict[float, list[tuple[Tensor, Tensor]]] = {}
        self.calibrate()

    def calibrate(self) -> None:
        small = self._copy_seconds(self._SMALL_BYTES, repeats=32)
        self._longest = self._copy_seconds(self._LARGE_BYTES, repeats=2)
        self._rate = (self._LARGE_BYTES - self._SMALL_BYTES) / (self._longest - small)
        self._overhead = small - self._SMALL_BYTES / self._rate
        self._copies.clear()

    def __call__(self, seconds: float) -> None:
        if seconds not in self._copies:
            count = math.ceil(seconds / self._longest)
            size = max(256, int((seconds / count - self._overhead) * self._rate) // 256 * 256)
            self._copies[seconds] = [(self._sink[:size], self._source[:size])] * count
        for sink, source in self._copies[seconds]:
            sink.copy_(source, non_blocking=True)

    def _copy_seconds(self, size: int, repeats: int) -> float:
        copy = partial(self._sink[:size].copy_, self._source[:size], non_blocking=True)
        return seconds_back_to_back(copy, repeats, self._sink.device)


class KernelHold:
    """One warp that watches the GPU's nanosecond timer. Like NCCL's kernels, it needs a free SM."""

    def __init__(self, device: torch.device) -> None:
        from benchmarks.replay.spin import spin

        self._spin = partial(spin[(1,)], num_warps=1)
        self._device = device
        self.calibrate()

    def calibrate(self) -> None:
        self._overhead = seconds_back_to_back(partial(self._spin, 0), 32, self._device)

    def __call__(self, seconds: float) -> None:
        self._spin(max(0, round((seconds - self._overhead) * 1e9)))
