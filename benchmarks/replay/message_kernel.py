"""Compiling and launching message.cu.

Triton cannot give a block 640 threads or a whole SM, and its launch takes the host longer than NCCL's.
"""

import ctypes
import struct
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from benchmarks.replay.links import Charge
from benchmarks.replay.noise import NOISE_BYTES, Noise
from sp_attn.support.cuda_driver import Function, compile_source, gpu_of

THREADS = 640  # as in NCCL's blocks
MOST_BUFFERS = 16  # that one launch fills

# The layout of `Message` in message.cu.
_HEADER = struct.Struct("3Q3d")
_BUFFER = struct.Struct("2Q")


def compile_kernel(architecture: str) -> bytes:
    """The machine code for an architecture such as "sm_90"."""
    source = Path(__file__).with_name("message.cu")
    constants = {"THREADS": THREADS, "MOST_BUFFERS": MOST_BUFFERS, "NOISE_BYTES": NOISE_BYTES}
    return compile_source(source, architecture, constants).code


class MessageKernel:
    """The kernel on a high-priority stream of its own, on which its launches run in order."""

    def __init__(self, code: bytes, noise: Noise, device: torch.device) -> None:
        self.stream = torch.cuda.Stream(device, priority=-1)
        self._stream_handle = self.stream.cuda_stream
        self._link_state = torch.zeros(2, dtype=torch.int64, device=device)
        self._noise = noise
        self._link_address = self._link_state.data_ptr()
        torch.cuda.synchronize(device)

        # NCCL's blocks keep others off their SM by taking its registers. Ours take its shared memory.
        properties: Any = torch.cuda.get_device_properties(device)  # the type stubs lack the field
        self._gpu = gpu_of(self.stream.device_index)
        self._function = Function(self._gpu, code, "replay_message", THREADS, properties.shared_memory_per_block_optin)
        # A launch copies its argument, so one buffer serves them all.
        self._message = ctypes.create_string_buffer(_HEADER.size + MOST_BUFFERS * _BUFFER.size)

    def launch(self, cost: Charge, buffers: Sequence[Tensor], launch_seconds: float = 0.0) -> None:
        """`launch_seconds` is the time that the device takes over an empty launch, which counts as latency."""
        if len(buffers) > MOST_BUFFERS:
            self.launch(Charge(0.0, channels=cost.channels), buffers[MOST_BUFFERS:])
            buffers = buffers[:MOST_BUFFERS]
        latency_ns = max(cost.latency - launch_seconds, 0.0) * 1e9
        link_ns = (cost.seconds - cost.latency) * 1e9
        channel_ns = cost.channel_seconds * 1e9
        noise = self._noise.pool_for(buffers[0]).data_ptr() if buffers else 0
        _HEADER.pack_into(self._message, 0, self._link_address, noise, len(buffers), latency_ns, link_ns, channel_ns)
        for index, buffer in enumerate(buffers):
            _BUFFER.pack_into(self._message, _HEADER.size + index * _BUFFER.size, buffer.data_ptr(), buffer.nbytes)
        with self._gpu:
            self._function.launch(cost.channels, self._message, stream=self._stream_handle)
