"""Compiling CUDA C++ and launching it. All use of NVRTC and the driver is here; import it only where they are needed.

PyTorch's CUDA wheels for Linux bring both libraries, so no CUDA toolkit has to be installed.
"""

import ctypes
from collections.abc import Mapping, Sequence
from functools import cache, lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from cuda.bindings import driver, nvrtc

from sp_attn.support.devices import current_stream_handle

TensorMap = ctypes.c_uint64 * 16


class Compiled(NamedTuple):
    code: bytes
    log: str  # the assembler's report of registers, spills and lost overlap


def compile_source(
    source: Path, architecture: str, constants: Mapping[str, float], headers: Mapping[str, str] | None = None
) -> Compiled:
    """For an architecture such as "sm_90". `headers` are texts by name, beside the files in the source's folder."""
    texts = {path.name: path.read_text() for path in source.parent.glob("*.cuh")} | dict(headers or {})
    options = [f"--gpu-architecture={architecture}", "--std=c++20", "-default-device", "--ptxas-options=-v"]
    options += [f"-D{name}={value + 0}" for name, value in constants.items()]  # which makes a number of a bool
    names, contents = [name.encode() for name in texts], [text.encode() for text in texts.values()]
    program = _checked(nvrtc.nvrtcCreateProgram(source.read_bytes(), source.name.encode(), len(texts), contents, names))
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), [option.encode() for option in options])
        log = bytearray(_checked(nvrtc.nvrtcGetProgramLogSize(program)))
        _checked(nvrtc.nvrtcGetProgramLog(program, log))
        if status:
            raise RuntimeError(f"{source} does not compile for {architecture}:\n{log.decode()}")
        code = bytearray(_checked(nvrtc.nvrtcGetCUBINSize(program)))
        _checked(nvrtc.nvrtcGetCUBIN(program, code))
    finally:
        nvrtc.nvrtcDestroyProgram(program)
    return Compiled(bytes(code), log.decode())


def compiler_version() -> tuple[int, int]:
    _, major, minor = nvrtc.nvrtcVersion()
    return major, minor


def driver_version() -> tuple[int, int]:
    """The newest CUDA that it serves."""
    version = _checked(driver.cuDriverGetVersion())
    return version // 1000, version % 1000 // 10


class Gpu:
    """The driver's calls go to this GPU inside a `with` block. A thread may have another current, or none."""

    def __init__(self, index: int) -> None:
        self.index = index
        self._context = _checked(driver.cuDevicePrimaryCtxRetain(_checked(driver.cuDeviceGet(index))))

    def __enter__(self) -> None:
        _checked(driver.cuCtxPushCurrent(self._context))

    def __exit__(self, *_: object) -> None:
        driver.cuCtxPopCurrent()


gpu_of = cache(Gpu)


class Function:
    """A kernel, loaded on one GPU. Launch it inside that GPU's `with` block."""

    def __init__(self, gpu: Gpu, code: bytes, name: str, threads: int, shared_bytes: int = 0) -> None:
        self._device_index = gpu.index
        self._block = threads, 1, 1, shared_bytes
        with gpu:
            module = _checked(driver.cuModuleLoadData(code))
            self._handle = _checked(driver.cuModuleGetFunction(module, name.encode()))
            limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            _checked(driver.cuFuncSetAttribute(self._handle, limit, shared_bytes))

    def launch(self, blocks: int, *arguments: Any, stream: int | None = None) -> None:
        """`arguments` are ctypes values, which are copied. By default it runs on PyTorch's current stream."""
        addresses = (ctypes.c_void_p * len(arguments))(*map(ctypes.addressof, arguments))
        stream = current_stream_handle(self._device_index) if stream is None else stream
        _checked(
            driver.cuLaunchKernel(self._handle, blocks, 1, 1, *self._block, stream, ctypes.addressof(addresses), 0)
        )


@lru_cache(maxsize=4096)  # PyTorch's allocator hands out the same addresses step after step
def tensor_map(address: int, itemsize: int, sizes: Sequence[int], strides: Sequence[int], box: Sequence[int]) -> Any:
    """A `TensorMap` for bulk copies of `box`, whose first dimension has 128 bytes, to swizzled shared memory.

    Dimensions go from the densest on. `strides` are in bytes, and leave out the first.
    """
    # The bindings' own call would not align its result, as the driver demands.
    buffer = ctypes.create_string_buffer(2 * ctypes.sizeof(TensorMap))
    encoded = TensorMap.from_buffer(buffer, -ctypes.addressof(buffer) % 64)
    kinds, rank = driver.CUtensorMapDataType, len(sizes)
    status = _library().cuTensorMapEncodeTiled(
        encoded,
        {1: kinds.CU_TENSOR_MAP_DATA_TYPE_UINT8, 2: kinds.CU_TENSOR_MAP_DATA_TYPE_UINT16}[itemsize].value,
        rank,
        ctypes.c_void_p(address),
        (ctypes.c_uint64 * rank)(*sizes),
        (ctypes.c_uint64 * rank)(*strides),
        (ctypes.c_uint32 * rank)(*box),
        (ctypes.c_uint32 * rank)(*[1] * rank),
        driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE.value,
        driver.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B.value,
        driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B.value,
        driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE.value,
    )
    return _checked((driver.CUresult(status), encoded))


@cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def _checked(reply: tuple[Any, ...]) -> Any:
    """The bindings return a status, followed by the result if there is one."""
    if reply[0]:
        raise RuntimeError(f"CUDA returned {reply[0]!r} for one of sp_attn's own kernels")
    return reply[-1]
