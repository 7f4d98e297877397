"""Compiling and launching message.cu. All use of the CUDA driver is here.

Triton cannot give a block 640 threads or a whole SM, and its launch takes the host longer than NCCL's.
"""

import ctypes
import struct
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from cuda.bindings import driver, nvrtc
from torch import Tensor

from benchmarks.replay.links import Charge
from benchmarks.replay.noise import NOISE_BYTES, Noise

THREADS = 640  # as in NCCL's blocks
MOST_BUFFERS = 16  # that one launch fills

# The layout of `Message` in message.cu.
_HEADER = struct.Struct("3Q3d")
_BUFFER = struct.Struct("2Q")


def compile_kernel(architecture: str) -> bytes:
    """The machine code for an architecture such as "sm_90"."""
    source = Path(__file__).with_name("message.cu")
    constants = {"THREADS": THREADS, "MOST_BUFFERS": MOST_BUFFERS, "NOISE_BYTES": NOISE_BYTES}
    options = [f"--gpu-architecture={architecture}", *(f"-D{name}={value}" for name, value in constants.items())]
    program = _checked(nvrtc.nvrtcCreateProgram(source.read_bytes(), source.name.encode(), 0, [], []))
    (status,) = nvrtc.nvrtcCompileProgram(program, len(options), [option.encode() for option in options])
    if status:
        log = bytes(_checked(nvrtc.nvrtcGetProgramLogSize(program)))
        _checked(nvrtc.nvrtcGetProgramLog(program, log))
        raise RuntimeError(f"{source} does not compile for {architecture}:\n{log.decode()}")
    code = bytes(_checked(nvrtc.nvrtcGetCUBINSize(program)))
    _checked(nvrtc.nvrtcGetCUBIN(program, code))
    return code


class MessageKernel:
    """The kernel on a high-priority stream of its own, on which its launches run in order."""

    def __init__(self, code: bytes, noise: Noise, device: torch.device) -> None:
        self.stream = torch.cuda.Stream(device, priority=-1)
        self._stream_handle = driver.CUstream(self.stream.cuda_stream)
        self._link_state = torch.zeros(2, dtype=torch.int64, device=device)
        self._noise = noise
        self._link_address = self._link_state.data_ptr()
        torch.cuda.synchronize(device)

        module = _checked(driver.cuModuleLoadData(code))
        self._function = _checked(driver.cuModuleGetFunction(module, b"replay_message"))
        # NCCL's blocks keep others off their SM by taking its registers. Ours take its shared memory.
        properties: Any = torch.cuda.get_device_properties(device)  # the type stubs lack the field
        self._shared_bytes = properties.shared_memory_per_block_optin
        limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        _checked(driver.cuFuncSetAttribute(self._function, limit, self._shared_bytes))

        # A launch copies its argument, so one buffer serves them all.
        self._message = ctypes.create_string_buffer(_HEADER.size + MOST_BUFFERS * _BUFFER.size)
        self._arguments = ctypes.c_void_p(ctypes.addressof(self._message))
        self._arguments_address = ctypes.addressof(self._arguments)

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
        grid, block = (cost.channels, 1, 1), (THREADS, 1, 1)
        _checked(
            driver.cuLaunchKernel(
                self._function, *grid, *block, self._shared_bytes, self._stream_handle, self._arguments_address, 0
            )
        )


def _checked(reply: tuple[Any, ...]) -> Any:
    """The bindings return a status, followed by the result if there is one."""
    if reply[0]:
        raise RuntimeError(f"CUDA returned {reply[0]!r} for replay's message kernel; `--hold copy` does without it")
    return reply[-1]
