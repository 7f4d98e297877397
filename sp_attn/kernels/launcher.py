"""Launching a small Triton kernel without going through Triton's dispatch, which takes longer than it runs."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from sp_attn.support.devices import current_stream_handle

_MOST_VARIANTS = 64


class _Variant(NamedTuple):
    """The kernel as it was compiled for some strides, dtypes and alignments."""

    launch: Callable[..., None]
    programs: int
    handles: tuple
    numbers: tuple[int, ...]
    device_index: int


class Launcher:
    """For a kernel whose arguments are tensors, then integers and flags, on a one-dimensional grid.

    `arguments_for` gives the number of programs and those integers. It is asked once for each set of strides, so
    the tensors' shapes must be the same at every launch.
    """

    def __init__(self, kernel: Any, arguments_for: Callable[[Sequence[Tensor]], tuple[int, tuple[int, ...]]]) -> None:
        self._kernel = kernel
        self._arguments_for = arguments_for
        self._variants: dict[tuple, _Variant] = {}

    def __call__(self, *tensors: Tensor) -> None:
        addresses = []
        traits = []  # all that Triton may specialise a kernel on
        for tensor in tensors:
            address = tensor.data_ptr()
            addresses.append(address)
            traits.append((tensor.stride(), tensor.dtype, address & 15))
        variant = self._variants.get(tuple(traits))
        if variant is None:
            self._compile_and_launch(tuple(traits), tensors)
        else:
            launch, programs, handles, numbers, device_index = variant
            launch(programs, 1, 1, current_stream_handle(device_index), *handles, *addresses, *numbers)

    def _compile_and_launch(self, traits: tuple, tensors: Sequence[Tensor]) -> None:
        programs, numbers = self._arguments_for(tensors)
        if compiled := self._kernel[(programs,)](*tensors, *numbers):  # None from the interpreter
            if len(self._variants) >= _MOST_VARIANTS:
                self._variants.clear()
            handles = compiled.function, compiled.packed_metadata, None, None, None  # no launch hooks
            self._variants[traits] = _Variant(compiled.run, programs, handles, numbers, tensors[0].get_device())
