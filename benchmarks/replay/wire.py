"""What stands in for the network: messages take their modelled time, in order, and deliver noise."""

import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Protocol

import torch
from torch import Tensor

from benchmarks.replay.holds import CopyHold, Hold, KernelHold
from benchmarks.replay.links import MOST_CHANNELS, Charge
from benchmarks.replay.noise import Noise
from benchmarks.replay.timing import seconds_back_to_back

HOLDS = ("sms", "copy", "kernel")  # the first is the default

Wait = Callable[[], None]


class Wire(Protocol):
    def calibrate(self) -> None: ...

    def transfer(self, cost: Charge, receive_buffers: Sequence[Tensor]) -> Wait:
        """Start a message after the earlier ones. The result makes the current stream wait for it."""


def make_wire(device: torch.device, hold: str | None = HOLDS[0]) -> Wire:
    """`hold` names what takes a message's time on a GPU."""
    if device.type != "cuda":
        return HostWire()
    if hold == "sms":
        return SmWire(device)
    return HoldWire(device, CopyHold(device) if hold == "copy" else KernelHold(device))


class SmWire:
    """Each message is one kernel that takes whole SMs, as NCCL's does.

    NCCL has a stream for each group, but groups on one link share its bandwidth. So there is a stream for each link:
    the messages of a group inside a node run beside those of a group that spans nodes.
    """

    def __init__(self, device: torch.device) -> None:
        from benchmarks.replay.message_kernel import MessageKernel, compile_kernel

        major, minor = torch.cuda.get_device_capability(device)
        code = compile_kernel(f"sm_{major}{minor}")
        noise = Noise(device)
        self._inside_node = MessageKernel(code, noise, device)
        self._between_nodes = MessageKernel(code, noise, device)
        self._device = device
        # Not torch.cuda.Event, which looks up the current stream in Python and so takes the host longer.
        self._issued = torch.Event(device)
        self.calibrate()

    def calibrate(self) -> None:
        empty_launch = partial(self._inside_node.launch, Charge(0.0, channels=MOST_CHANNELS), [])
        with torch.cuda.stream(self._inside_node.stream):
            self._launch_seconds = seconds_back_to_back(empty_launch, 32, self._device)

    def transfer(self, cost: Charge, receive_buffers: Sequence[Tensor]) -> Wait:
        kernel = self._between_nodes if cost.between_nodes else self._inside_node
        self._issued.record()
        self._issued.wait(kernel.stream)
        kernel.launch(cost, receive_buffers, self._launch_seconds)
        arrived = torch.Event(self._device)
        arrived.record(kernel.stream)
        return arrived.wait


class HoldWire:
    """Each message is a hold, which takes no SM or a sliver of one. Holds run in order on one side stream.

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

    def transfer(self, cost: Charge, receive_buffers: Sequence[Tensor]) -> Wait:
        issuer = torch.cuda.current_stream(self._device)
        self._issued.record(issuer)
        self._issued.wait(self._hold_stream)
        self._issued.wait(self._fill_stream)
        try:
            torch.cuda.set_stream(self._hold_stream)  # a fraction of the context manager's host time
            self._hold(cost.seconds)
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
    """Each message is a sleep, for trying the harness without a GPU."""

    def __init__(self) -> None:
        self._noise = Noise(torch.device("cpu"))
        self._free_at = 0.0

    def calibrate(self) -> None:
        """The host's clock needs none."""

    def transfer(self, cost: Charge, receive_buffers: Sequence[Tensor]) -> Wait:
        arrival = max(self._free_at, time.perf_counter()) + cost.seconds
        self._free_at = arrival
        for buffer in receive_buffers:
            self._noise.fill(buffer)
        return lambda: time.sleep(max(0.0, arrival - time.perf_counter()))
