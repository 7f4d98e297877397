"""Launching a small Triton kernel without going through Triton's dispatch, which takes longer than it runs."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

_MOST_ENTRIES = 4096


class Launcher:
    """For a kernel whose arguments are tensors, then integers and flags, on a one-dimensional grid."""

    def __init__(self, kernel: Any) -> None:
        self._kernel = kernel
        self._runners: dict[tuple, Callable[..., None]] = {}

    def __call__(self, programs: int, tensors: Sequence[Tensor], numbers: tuple[int, ...]) -> None:
        addresses = [tensor.data_ptr() for tensor in tensors]
        # Everything that Triton may specialise a kernel on.
        key = (
            programs,
            numbers,
            tensors[0].get_device(),
            *[tensor.dtype for tensor in tensors],
            *[address & 15 for address in addresses],
        )
        if runner := self._runners.get(key):
            runner(*addresses, *numbers)
        elif compiled := self._kernel[(programs,)](*tensors, *numbers):  # None from the interpreter
            if len(self._runners) >= _MOST_ENTRIES:
                self._runners.clear()
            self._runners[key] = compiled[programs, 1, 1]
