"""Two CUDA streams that waves or stages take in turn, so that one kernel's start fills the SMs left by another's end.

Memory needs `record_stream`, which delays its reuse, only for what outlives the call. A wave allocates on its own
lane, the caller's stream waits for the side lane before it reads the results, and the side lane then waits for those
reads. So whoever allocates next on the side stream, which comes from PyTorch's shared pool, is ordered after them.
"""

from collections.abc import Sequence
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

    def keep(self, tensors: Sequence[Tensor | None]) -> None:
        """Let the caller's stream use the current lane's tensors after the call."""

    def join(self) -> None:
        """Return to the caller's stream, after the work of both lanes."""


class TwoLanes(Lanes):
    def __init__(self, device: torch.device) -> None:
        main = torch.cuda.current_stream(device.index)
        self._streams = main, _side_stream(device.index, main.cuda_stream)
        self._lane, self._forked = 0, False
        self._shared: list[Tensor] = []

    def __exit__(self, *exception: object) -> None:
        self.join()
        if not torch.cuda.is_current_stream_capturing():  # a graph has a memory pool of its own
            self._streams[1].wait_stream(self._streams[0])

    def join(self) -> None:
        self.switch(0)
        if self._forked:
            self._streams[0].wait_stream(self._streams[1])
            self._forked = False

    def keep(self, tensors: Sequence[Tensor | None]) -> None:
        if self._lane:
            self.adopt(tensors)

    def adopt(self, tensors: Sequence[Tensor | None]) -> None:
        """`keep`, for tensors of either lane."""
        for tensor in tensors:
            if tensor is not None:
                tensor.record_stream(self._streams[0])

    def catch_up(self) -> None:
        """Order the current lane after all that is queued on the other."""
        self._streams[self._lane].wait_stream(self._streams[1 - self._lane])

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
