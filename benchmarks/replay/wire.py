"""What stands in for the network: messages take their modelled time, in order, and deliver noise."""

import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Protocol

import torch
from torch import Tensor

from benchmarks.replay.holds import Hold

_NOISE_BYTES = 4 * 2**20  # stays in an H100's L2 cache, so a fill costs its writes alone
_WORD_BYTES = 8

Wait = Callable[[], None]


class Wire(Protocol):
    def calibrate(self) -> None: ...

    def transfer(self, seconds: float, receive_buffers: Sequence[Tensor]) -> Wait:
        """Start a message after the earlier ones. The result makes the current stream wait for it."""


class Noise:
    """Fills buffers with standard normal bf16 values, whose bits are of ordinary size as fp16 or fp32 too.

    Attention draws less power on zeros, and so runs faster than on real data.
    """

    def __init__(self, device: torch.device) -> None:
        generator = torch.Generator(device).manual_seed(1)
        values = torch.randn(_NOISE_BYTES // 2, dtype=torch.bfloat16, device=device, generator=generator)
        self._bytes = values.view(torch.uint8)
        self._words = values.view(torch.int64)

    def fill(self, buffer: Tensor) -> None:
        if buffer.numel() == 0:
            return
        target = buffer.detach().view(-1).view(torch.uint8)
        whole = target.numel() // _NOISE_BYTES * _NOISE_BYTES
        if whole:
            # The broadcast copy is not vectorised, so give it wide elements where alignment allows.
            source = self._bytes if target.storage_offset() % _WORD_BYTES else self._words
            target[:whole].view(source.dtype).view(-1, source.numel()).copy_(source)
            target = target[whole:]
        if rest := target.numel():
            target.copy_(self._bytes[:rest])


class CudaWire:
    """Holds run in order on one side stream, as NCCL's kernels do.

    Fills need SMs, so they get a second stream: one that waits behind an attention kernel delays its own
    message by no more than its few microseconds, and never the holds of later messages.
    """

    def __init__(self, device: torch.device, hold: Hold) -> None:
        self._device = device
        self._noise = Noise(device)
        self._hold = hold
        self._hold_stream = torch.cuda.Stream(device, priority=-1)
        self._fill_stream = torch.cuda.Stream(device, priority=-1)
        self._issued = torch.cuda.Event()

    def calibrate(self) -> None:
        with torch.cuda.stream(self._hold_stream):
            self._hold.calibrate()

    def transfer(self, seconds: float, receive_buffers: Sequence[Tensor]) -> Wait:
        issuer = torch.cuda.current_stream(self._device)
        self._issued.record(issuer)
        self._issued.wait(self._hold_stream)
        self._issued.wait(self._fill_stream)
        try:
            torch.cuda.set_stream(self._hold_stream)  # a fraction of the context manager's host time
            self._hold(seconds)
            torch.cuda.set_stream(self._fill_stream)
            for buffer in receive_buffers:
                self._noise.fill(buffer)
        finally:
            torch.cuda.set_stream(issuer)
        return partial(self._wait, self._hold_stream.record_event(), self._fill_stream.record_event())

    def _wait(self, held: torch.cuda.Event, filled: torch.cuda.Event) -> None:
        stream = torch.cuda.current_stream(self._device)
        held.wait(stream)
        filled.wait(stream)


class HostWire:
    """The same on the CPU, for trying the harness without a GPU."""

    def __init__(self) -> None:
        self._noise = Noise(torch.device("cpu"))
        self._free_at = 0.0

    def calibrate(self) -> None:
        """The host's clock needs none."""

    def transfer(self, seconds: float, receive_buffers: Sequence[Tensor]) -> Wait:
        self._free_at = arrival = max(self._free_at, time.perf_counter()) + seconds
        for buffer in receive_buffers:
            self._noise.fill(buffer)
        return lambda: time.sleep(max(0.0, arrival - time.perf_counter()))
