"""Two CUDA streams that waves take in turn, so that one kernel's start fills the SMs left by another's end.

Memory is safe without `record_stream`: a wave allocates, uses and frees its buffers on its own lane, and the side
lane does nothing before it has waited for the caller's stream, which waits for it in turn at the end.
"""

from functools import lru_cache
from typing import Self

import torch
from torch import Tensor


class Lanes:
    """One lane: the caller's stream."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        pass

    def switch(self, wave: int) -> None:
        """Make the wave's lane the current stream."""

    def share(self, tensors: list[Tensor]) -> None:
        """Let the other lane read tensors that the current one has just received."""


class TwoLanes(Lanes):
    def __init__(self, device: torch.device) -> None:
        main = torch.cuda.current_stream(device.index)
        self._streams = main, _side_stream(device.index, main.cuda_stream)
        self._lane, self._forked = 0, False
        self._shared: list[Tensor] = []

    def __exit__(self, *exception: object) -> None:
        self.switch(0)
        if self._forked:
            self._streams[0].wait_stream(self._streams[1])
        self._shared.clear()

    def switch(self, wave: int) -> None:
        if wave % 2 == self._lane:
            return
        if not self._forked:
            self._streams[1].wait_stream(self._streams[0])
            self._forked = True
        self._lane = wave % 2
        torch.cuda.set_stream(self._streams[self._lane])

    def share(self, tensors: list[Tensor]) -> None:
        self._streams[1 - self._lane].wait_stream(self._streams[self._lane])
        self._shared += tensors  # freed earlier, they could be reused while the other lane reads them


@lru_cache(maxsize=64)
def _side_stream(device: int, main_stream: int) -> torch.cuda.Stream:
    """One per caller's stream, since what it allocates is later used, and freed, on that stream."""
    while (stream := torch.cuda.Stream(device)).cuda_stream == main_stream:  # both come from one small pool
        pass
    return stream
